code: KP506
name: shared-memory-stalls
severity: high
cause: Shared memory is read or written as fast as it can go, and warps queue for it.
fixes:
  - give each thread several outputs, so that a value is read once and used from a register
  - read 16 bytes at a time
example: |
  - for (int tap = 0; tap < 64; tap++) total += row[i + tap];
  + float4 v = row4[i + tap];   // serves four outputs
shows: "shared memory at {l1_busy:.0%} of its peak"
evidence: [shared_passes]
advice:
  when: l1_busy > 0.85 and shared_traffic > 0.6 and queue_stalls > 0.25 and tensor_busy < 0.6
  message: "{kernel} queues for shared memory {queue_stalls:.0%} of the time"
  gain: min(headroom, 0.9 / max(dram_busy, tensor_busy, fma_busy))
