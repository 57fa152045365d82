code: KP501
name: low-occupancy
severity: high
classes: [latency-bound, memory-bound, mixed]
cause: >
  Each SM holds too few warps to cover the wait for memory, and no unit is busy. Low occupancy alone is no fault: the
  best matrix kernels run at 15%.
fixes:
  - do: ask for less shared memory, with a smaller tile or fewer stages
    when: occupancy_limiter == 'shared memory'
  - do: use blocks of 128 to 256 threads
    when: occupancy_limiter not in ('shared memory', 'registers')
  - do: keep fewer values alive, or set __launch_bounds__ or maxnreg
    when: occupancy_limiter == 'registers'
example: |
  - kernel<<<grid, 128, 96 << 10>>>(x, y);
  + kernel<<<grid, 128, 128 * sizeof(float4)>>>(x, y);
shows: "{occupancy:.0%} occupancy, from {block_threads} threads, {registers} registers and {size(shared_bytes)} a block"
evidence: [memory_stalls, samples]
supersedes: [KP502]
advice:
  when: allowed_occupancy <= 0.5 and occupancy < 0.45 and waves > 1 and busiest < 0.6 and tensor_busy < 0.05
  message: "{kernel} is held to {allowed_occupancy:.0%} occupancy by {occupancy_limiter}"
  gain: min(headroom, 0.9 / busiest, 0.9 / occupancy)
