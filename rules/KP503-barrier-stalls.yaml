code: KP503
name: barrier-stalls
severity: high
classes: [latency-bound, memory-bound, mixed]
cause: Most warps stand at a barrier while a few do the work before it.
fixes:
  - share the work before the barrier among all threads; reduce with warp shuffles, and then once across warps
  - use fewer barriers, with a second buffer or with __syncwarp where one warp is enough
  - use smaller blocks, so that others can run meanwhile
example: |
  - if (threadIdx.x == 0) for (int i = 0; i < 256; i++) total += parts[i];
  + for (int lane = 16; lane; lane /= 2) total += __shfl_xor_sync(~0u, total, lane);
shows: "{active_lanes:.0%} of lanes active"
evidence: [barrier_stalls]
advice:
  when: barrier_stalls > 0.4 and busiest < 0.6 and tensor_busy < 0.05 and launch_us > 10
  message: "{kernel} waits at barriers {barrier_stalls:.0%} of the time"
  gain: min(headroom, 0.9 / busiest, 1 / max(1 - barrier_stalls, 0.01))
