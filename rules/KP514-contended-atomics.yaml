code: KP514
name: contended-atomics
severity: high
classes: [latency-bound, memory-bound, mixed]
cause: >
  Many threads update the same few addresses, and L2 applies their atomics one at a time. Or each atomic brings a fence,
  as Triton's do unless they are relaxed.
fixes:
  - do: pass sem="relaxed" to an atomic that orders no other access
    when: origin == 'triton' and fences != 'none' and (atomic_busy <= 0.25 or busiest >= 0.5)
  - reduce within the warp and the block first, and let one thread add the result
  - for a histogram, keep a copy for each block in shared memory
example: |
  - atomicAdd(total, value);
  + value = block_sum(value);
  + if (threadIdx.x == 0) atomicAdd(total, value);
shows: "DRAM at {dram_busy:.0%} of its peak"
evidence: [atomics]
supersedes: [KP502, KP503, KP507]
advice:
  when: >
    launch_us > 10 and (
      (atomic_busy > 0.25 and busiest < 0.5)
      or (origin == 'triton' and first(fences, 'none') != 'none' and atomic_busy > 0.02 and headroom > 1.5))
  message: "{kernel} waits for atomics{' on a few addresses' if atomic_busy > 0.25 and busiest < 0.5 else ' and their fences'}"
  gain: headroom
