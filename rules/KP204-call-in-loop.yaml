code: KP204
name: call-in-loop
severity: high
cause: An innermost loop calls a function for each element, which costs a call and keeps the loop scalar.
fixes:
  - make the function static inline; under -fPIC an exported function is not inlined
  - for exp, log and the like, use a vector maths library (libmvec with -ffast-math, or SLEEF)
example: |
  - float scale(float x) { return 2 * x; }
  + static inline float scale(float x) { return 2 * x; }
shows: "{'a call' if loop_calls else 'no call'} in an innermost loop"
evidence: [loop_calls]
supersedes: [KP201, KP202, KP203]
advice:
  when: loop_calls and not vector_loops
  message: "{kernel} calls a function for each element"
  gain: min(headroom, 32)
regression:
  when: now.loop_calls and not was.loop_calls and (now.vector_loops < was.vector_loops or now.scalar_loops <= was.scalar_loops)
  message: "{kernel} now calls a function for each element on {arch}"
expect:
  name: no-loop-calls
  holds: not loop_calls
