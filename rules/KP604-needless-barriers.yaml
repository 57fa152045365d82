code: KP604
name: needless-barriers
severity: low
cause: >
  There are more barriers than accesses of shared memory for them to order. The kernel is at its roofline, so this
  costs no time, but it does cost energy.
fixes:
  - remove each barrier that does not stand between a write and another thread's read
example: |
  - __syncthreads();   // no thread reads what another wrote
    y[i] = 2 * v;
shows: "{barriers:.0f} barriers for {shared_accesses:.0f} accesses of shared memory"
evidence: [barrier_instructions]
advice:
  when: headroom < 1.15 and barriers > 2 * shared_accesses and tensor_busy < 0.05 and 32 * barriers > 0.1 * instructions
  message: "{kernel} spends energy on barriers that order nothing"
  energy: barrier_energy
