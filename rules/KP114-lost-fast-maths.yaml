code: KP114
name: lost-fast-maths
severity: high
cause: >
  A division, a root or a sine that was one approximate instruction is now the exactly rounded routine, in code that has
  too much arithmetic to hide it behind memory. A build that loses --use_fast_math does this.
fixes:
  - restore --use_fast_math, or use __fdividef, rsqrtf and __sinf where their error is acceptable
  - in Triton, use / and tl.sqrt in place of tl.div_rn and tl.sqrt_rn
example: |
  - nvcc -O3 kernel.cu
  + nvcc -O3 --use_fast_math kernel.cu
shows: "{maths}"
evidence: [maths]
regression:
  when: >
    ('fast division' in was.maths and 'exact division' in now.maths)
    or ('fast root' in was.maths and 'exact root' in now.maths)
    or ('fast sine' in was.maths and 'exact sine' in now.maths)
  message: "{kernel} has lost its fast maths on {arch}"
