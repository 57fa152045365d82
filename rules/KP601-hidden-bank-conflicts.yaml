code: KP601
name: hidden-bank-conflicts
severity: low
cause: >
  Shared-memory accesses are repeated for bank conflicts. The kernel is at its roofline, so this costs no time, but
  it does cost energy.
fixes:
  - pad each row by one access, or swizzle the column with the row
example: |
  - __shared__ float tile[32][40];
  + __shared__ float tile[32][33];
shows: "{bank_conflicts:.1f} times the passes needed"
evidence: [bank_conflicts]
advice:
  when: headroom < 1.15 and bank_conflicts > 1.5 and conflict_energy > 0.02
  message: "{kernel} spends energy on bank conflicts"
  energy: conflict_energy
