code: KP305
name: idle-gaps
severity: high
cause: The GPU runs out of work while the host does something else between two launches.
fixes:
  - take the host's work out of the call, or cache its result
  - queue the long kernels first, so that the host works while they run
example: |
  - y.mul_(correction())     # a millisecond of Python
  + y.mul_(CORRECTION)
shows: "{duration(host_gap_us)} idle of {duration(timeline_us)}"
advice:
  when: host_gap_us > 100 and host_gap_us > 0.1 * timeline_us
  message: "{kernel} leaves the GPU idle for {host_gap_us / timeline_us:.0%} of its time"
  gain: timeline_us / (timeline_us - host_gap_us)
