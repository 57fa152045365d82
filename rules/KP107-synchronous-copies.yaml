code: KP107
name: synchronous-copies
severity: high
classes: [compute-bound, mixed]
cause: >
  Tiles reach shared memory through registers, so the tensor cores wait for each load. With cp.async or TMA the
  next tiles arrive while the current ones are multiplied.
fixes:
  - use num_stages of 3 or 4
  - feed loaded tiles straight to the product, with no arithmetic or branch in between
example: |
  - kernel[grid](..., num_stages=1)
  + kernel[grid](..., num_stages=3)
shows: "{'asynchronous copies' if async_copies else 'plain loads'}"
evidence: [loads]
supersedes: [KP502]
advice:
  when: origin != 'library' and newest_mma and not async_copies and bottleneck != 'unknown'
  message: "{kernel} does not overlap its loads with its products"
  gain: headroom
regression:
  when: was.async_copies and not now.async_copies
  message: "{kernel} no longer copies tiles asynchronously on {arch}"
expect:
  name: async-copies
  holds: async_copies
  of: any
