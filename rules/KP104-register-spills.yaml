code: KP104
name: register-spills
severity: high
cause: >
  Values that do not fit in registers go to local memory and back on every pass of the main loop. An array indexed
  at run time does the same, and so does one passed to a function that is not inlined.
fixes:
  - use a smaller tile or more warps, so that each thread holds fewer values
  - lift a register cap (maxnreg, __launch_bounds__, -maxrregcount)
  - index arrays only with compile-time constants, and inline the functions that take them
example: |
  - kernel[grid](..., BM=256, BN=256, num_warps=4)   # 512 accumulators a thread
  + kernel[grid](..., BM=128, BN=256, num_warps=8)
shows: "{spills if spills != 'none' else 'some' if first(local_traffic, 0) or first(helpers, 'none') == 'spilling' else 'no'} spills"
evidence: [helper_spills, spills, local_sectors]
supersedes: [KP108, KP501, KP502, KP509, KP510, KP511]
advice:
  when: first(local_traffic > 0.2, spills in ('moderate', 'heavy'))
  message: "{kernel} spills registers to local memory on {arch}"
  gain: headroom
regression:
  when: >
    (now.spills == 'heavy' and was.spills in ('none', 'light')) or (now.spills == 'moderate' and was.spills == 'none')
    or (now.helpers == 'spilling' and was.helpers == 'in registers' and was.spills == 'none')
    or now.spill_percent >= max(4 * was.spill_percent, 20)
  message: "{kernel} now spills {'many more ' if was.spills != 'none' else ''}registers to local memory on {arch}"
expect:
  name: no-spills
  holds: spills == 'none'
