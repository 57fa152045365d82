code: KP510
name: register-pressure
severity: high
classes: [latency-bound, memory-bound, mixed]
cause: >
  Each thread holds so many registers that few warps fit on an SM, and those few cannot cover the wait for memory. A
  path that never runs costs its registers too.
fixes:
  - unroll less, or give each thread fewer elements
  - move a rare, large path into a loop or a kernel of its own
  - cap the registers with __launch_bounds__ or maxnreg, and check for spills
example: |
  - #pragma unroll
  + #pragma unroll 1
    for (int i = 0; i < 192; i++) spread += fabsf(samples[i] - mean);
shows: "{occupancy:.0%} occupancy"
evidence: [memory_stalls, samples]
supersedes: [KP501, KP502]
advice:
  when: registers > 96 and occupancy_limiter == 'registers' and waves > 1 and busiest < 0.6 and tensor_busy < 0.05
  message: "{kernel} is held to {allowed_occupancy:.0%} occupancy by its {registers} registers a thread"
  gain: min(headroom, 0.9 / busiest, 0.9 / occupancy)
