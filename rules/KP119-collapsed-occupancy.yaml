code: KP119
name: collapsed-occupancy
severity: high
cause: >
  Registers now leave room for a quarter of an SM's warps or fewer, and each has too few loads under way to make up for
  it. A path that never runs takes its registers all the same.
fixes:
  - move a rare, large path into a loop or a kernel of its own
  - cap the registers with __launch_bounds__ or maxnreg, and check for spills
example: |
  - #pragma unroll
  + #pragma unroll 1
    for (int i = 0; i < 128; i++) spread += fabsf(samples[i] - mean);
shows: "{'few' if resident_warps == 'starved' else 'many'} warps on an SM"
evidence: [resident_warps]
regression:
  when: was.resident_warps == 'high' and now.resident_warps == 'starved'
  message: "{kernel} now takes so many registers that it cannot keep memory busy on {arch}"
