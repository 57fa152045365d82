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
shows: >
  {'plain loads' if not async_copies
  else 'copies that are awaited at once' if first(awaited_copies, 0) or first(tile_copies, 'none') == 'awaited'
  else 'plain loads for some tiles' if first(tile_copies, 'none') == 'partly' else 'asynchronous copies'}
evidence: [late_tiles, awaited_copies, loads]
supersedes: [KP502]
advice:
  when: origin != 'library' and newest_mma and (not async_copies or first(awaited_copies, 0)) and bottleneck != 'unknown'
  message: "{kernel} does not overlap its loads with its products"
  gain: headroom
regression:
  when: >
    (was.async_copies and not now.async_copies)
    or (was.tile_copies == 'ahead' and (
      (first(now.awaited_copies, 0) and not first(was.awaited_copies, 1)) or
      now.tile_copies == 'awaited' or (now.tile_copies == 'partly' and now.async_sites < was.async_sites)))
  message: "{kernel} no longer copies {'all ' if now.async_copies else ''}tiles asynchronously on {arch}"
expect:
  name: async-copies
  holds: async_copies
  of: any
