code: KP512
name: too-few-blocks
severity: high
cause: The grid is too small to fill the GPU, so SMs stand empty or hold only a few warps.
fixes:
  - launch several blocks for each SM; lift a cap on the grid, use smaller tiles, or split a long loop among blocks
  - split a long reduction among blocks, and add the parts up afterwards
example: |
  - kernel<<<32, 1024>>>(x, y, size);
  + kernel<<<size / 256, 256>>>(x, y, size);
shows: "SMs have work {sm_active:.0%} of the time, at {occupancy:.0%} occupancy"
evidence: [samples]
supersedes: [KP502]
advice:
  when: >
    (blocks < 0.75 * multiprocessors or (waves < 0.4 and tensor_busy < 0.05)) and busiest < 0.6 and launch_us > 10
  message: "{kernel} has {blocks} blocks of {block_threads} threads for {multiprocessors} SMs"
  gain: min(headroom, 0.9 / busiest, 1 / max(waves, 0.01))
