code: KP508
name: bank-conflicts
severity: high
cause: Threads of a warp hit different words of one shared-memory bank, and are served one after another.
fixes:
  - do: store both operands with the summed dimension contiguous, since 8-bit and TF32 tiles are otherwise transposed on the way
    when: origin == 'triton' and newest_mma and narrowest_operand_bits != 16
  - do: Triton lays out shared memory itself; use larger or squarer tiles, and load them as they lie in place of tl.trans
    when: origin == 'triton'
  - do: "pad each row by one access: a word, or 16 bytes for vectors"
    when: origin != 'triton'
  - do: swizzle the column with the row, as in column ^ row
    when: origin != 'triton'
example: |
  - __shared__ float tile[32][32];
  + __shared__ float tile[32][33];
shows: "shared memory at {l1_busy:.0%} of its peak"
evidence: [bank_conflicts]
supersedes: [KP503, KP506]
advice:
  when: bank_conflicts > 1.5 and shared_traffic > 0.1 and l1_busy > 0.6 and headroom >= 1.15
  message: "{kernel} takes {bank_conflicts:.1f} times the passes through shared memory that it needs"
  gain: min(headroom, bank_conflicts)
