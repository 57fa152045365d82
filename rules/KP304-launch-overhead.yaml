code: KP304
name: launch-overhead
severity: high
cause: The kernels are shorter than the time that the host takes to launch them, so the GPU mostly waits.
fixes:
  - launch once over the whole batch, or fuse the kernels
  - capture the call in a CUDA graph, as torch.compile(mode="reduce-overhead") does
example: |
  - for row, factor, out in zip(x, factors, y):
  -     torch.mul(row, factor, out=out)
  + y = x * factors[:, None]
shows: "{device_operations} launches and copies of {duration(busy_us / device_operations)} each"
evidence: [launches]
advice:
  when: device_operations >= 4 and launch_gap_us > 0.2 * timeline_us
  message: "{kernel} spends {launch_gap_us / timeline_us:.0%} of its time between launches"
  gain: timeline_us / (timeline_us - launch_gap_us)
