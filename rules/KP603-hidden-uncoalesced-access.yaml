code: KP603
name: hidden-uncoalesced-access
severity: low
cause: >
  Each sector is asked for several times, and the caches absorb the repeats. The kernel is at its roofline, so this
  costs no time, but it does cost energy.
fixes:
  - load a thread's neighbouring elements as one vector, or let neighbouring threads take neighbouring elements
example: |
  - v = make_float4(x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]);
  + v = x4[i];
shows: "{sector_excess:.1f} times the sectors needed"
evidence: [wasted_sectors]
advice:
  when: headroom < 1.15 and sector_excess > 1.5 and sector_energy > 0.02
  message: "{kernel} spends energy on uncoalesced accesses"
  energy: sector_energy
