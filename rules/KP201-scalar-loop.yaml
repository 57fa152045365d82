code: KP201
name: scalar-loop
severity: critical
cause: >
  A loop on the CPU handles one element at a time. The compiler gives up on vectors when a loop can exit early, when
  its arrays may overlap, or when optimisation is off. Where elements are not adjacent, it may keep vectors but
  fill them one lane at a time.
fixes:
  - take breaks, returns and dependences between iterations out of the loop
  - let the innermost loop walk adjacent elements
  - mark pointers restrict and build with -O3; -fopt-info-vec-missed or -Rpass-missed=loop-vectorize gives the reason
example: |
  for (long i = 0; i < n; i++) {
  -   if (x[i] != x[i]) break;
      total += x[i] * y[i];
shows: "{vector_loops} vector and {scalar_loops} scalar loops{', loaded lane by lane' if first(vector_loads, 'none') == 'lanes' else ''}"
evidence: [lane_loads, scalar_loop]
supersedes: [KP202]
advice:
  when: scalar_loops and not vector_loops
  message: "{kernel} has no vectorised loop on {arch}"
  gain: min(headroom, 8)
regression:
  when: >
    (now.vector_loops < was.vector_loops and now.scalar_loops and (not now.vector_loops or now.scalar_loops > was.scalar_loops))
    or (was.vector_loads == 'whole' and now.vector_loads == 'lanes' and now.vector_loops <= was.vector_loops)
  message: >
    {'a loop of ' if now.vector_loops else ''}{kernel}
    {'now fills its vectors one lane at a time' if now.vector_loads == 'lanes' and was.vector_loads == 'whole' else 'is no longer vectorised'}
    on {arch}
expect:
  name: vectorised
  holds: vector_loops > 0
  of: any
