code: KP605
name: costly-instructions
severity: low
cause: >
  An exactly rounded division, reciprocal or root takes about ten instructions where the fast one takes two, and an
  integer division twenty. The kernel is at its roofline, so this costs no time, but it does cost energy.
fixes:
  - use __fdividef or rsqrtf where an error of two units in the last place is enough
  - divide integers by constants, or by a multiplier that the host works out
example: |
  - y = x / (1 + expf(-x));
  + y = __fdividef(x, 1 + __expf(-x));
shows: "{instructions / dram_bytes:.1f} instructions a byte"
evidence: [division_instructions]
advice:
  when: headroom < 1.15 and division_energy > 0.05
  message: "{kernel} spends energy on exact divisions"
  energy: division_energy
