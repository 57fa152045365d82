code: KP602
name: hidden-spills
severity: low
cause: >
  Values go through local memory. The kernel is at its roofline, so this costs no time, but it does cost energy.
fixes:
  - index arrays only with compile-time constants
  - lift a register cap, or keep fewer values alive
example: |
  - y = table[shift];
  + y = table[SHIFT];   // a template argument
shows: "{local_traffic:.0%} of the traffic is local"
evidence: [local_sectors]
supersedes: [KP104]
advice:
  when: headroom < 1.15 and local_traffic > 0.1
  message: "{kernel} spends energy on local memory"
  energy: spill_energy
