code: KP112
name: fence-in-loop
severity: high
cause: >
  A device-wide fence makes a thread wait until the whole GPU can see its writes, and one on each pass keeps passes from
  overlapping. Triton's atomics bring one unless they are relaxed.
fixes:
  - pass sem="relaxed" to an atomic that orders no other access
  - in CUDA, move __threadfence() behind the loop, or use memory_order_relaxed
example: |
  - tl.atomic_add(y_ptr + offsets, values)
  + tl.atomic_add(y_ptr + offsets, values, sem="relaxed")
shows: "{'a fence on each pass' if fences == 'each pass' else 'no fence in a loop'}"
evidence: [fences]
regression:
  when: was.fences == 'none' and now.fences == 'each pass'
  message: "{kernel} now has a device-wide fence inside its loop on {arch}"
