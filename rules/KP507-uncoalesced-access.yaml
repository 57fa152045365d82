code: KP507
name: uncoalesced-access
severity: high
classes: [latency-bound, memory-bound, mixed]
cause: Neighbouring threads touch addresses that lie far apart, so most of each 32-byte sector is moved for nothing.
fixes:
  - let the fastest thread index run along the contiguous dimension
  - if one side must be strided, transpose a tile through shared memory
  - store a structure of arrays, not an array of structures
example: |
  - int i = thread * width + blockIdx.y;
  + int i = blockIdx.y * width + thread;
shows: "L1 at {l1_busy:.0%} and L2 at {l2_busy:.0%} of their peaks"
evidence: [wasted_sectors]
supersedes: [KP502, KP509, KP511]
advice:
  when: sector_excess > 1.5 and headroom >= 1.15 and (max(l1_busy, l2_busy) > 0.6 or memory_stalls > 0.5)
  message: "{kernel} touches {sector_excess:.1f} times the sectors that its bytes need"
  gain: min(headroom, sector_excess)
