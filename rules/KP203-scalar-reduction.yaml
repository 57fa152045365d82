code: KP203
name: scalar-reduction
severity: critical
cause: >
  The loop multiplies in vectors but adds the lanes up one by one, because the compiler may not reorder a
  floating-point sum without leave. It runs at scalar speed.
fixes:
  - 'put "#pragma omp simd reduction(+ : total)" on the loop, and build with -fopenmp-simd, without which it is ignored'
example: |
  - cc -O3 kernel.c
  + cc -O3 -fopenmp-simd kernel.c
shows: "{'a sum taken lane by lane' if scalar_reduction else 'no scalar sum'}"
evidence: [scalar_reduction]
supersedes: [KP201, KP202]
advice:
  when: scalar_reduction
  message: "{kernel} adds up its vectors one lane at a time"
  gain: min(headroom, vector_bits / 32 if vector_bits else 8)
regression:
  when: now.scalar_reduction and not was.scalar_reduction and now.vector_loops < was.vector_loops
  message: "{kernel} now adds up its vectors one lane at a time on {arch}"
expect:
  name: no-scalar-reduction
  holds: not scalar_reduction
