code: KP504
name: divergent-branches
severity: high
classes: [compute-bound, latency-bound, mixed]
cause: >
  Threads of one warp take different branches or loop for different lengths. The warp runs each path in turn, with
  the other lanes idle.
fixes:
  - arrange the data or the indices so that a warp's 32 threads take the same path
  - compute both sides of a short branch, and select
  - give a warp, not a thread, to each item of uneven length
example: |
  - switch (threadIdx.x % 8) {
  + switch (threadIdx.x / 32) {
shows: "{branch_stalls:.0%} of the time waiting for branches"
evidence: [idle_lanes]
supersedes: [KP505]
advice:
  when: (active_lanes < 0.5 and issue_busy > 0.5) or (branch_stalls > 0.3 and busiest < 0.75)
  message: "{kernel} runs with {active_lanes:.0%} of its lanes active"
  gain: min(headroom, 1 / active_lanes / max(1 - branch_stalls, 0.01))
