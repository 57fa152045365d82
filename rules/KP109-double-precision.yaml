code: KP109
name: double-precision
severity: high
cause: >
  Arithmetic runs on the FP64 pipe: at half the fp32 rate on data-centre GPUs, a sixty-fourth on others, and with no
  fast exp, log or divide. On a CPU each vector holds half as many values. In C and C++
  one literal without an f is enough.
fixes:
  - compute in fp32; write 0.5f rather than 0.5, and expf rather than exp
example: |
  - y[i] = 0.5 * x[i] + 0.1;
  + y[i] = 0.5f * x[i] + 0.1f;
shows: "{'FP64 arithmetic' if first(fp64 or fp64_results, fp64, float_bits == 64) else 'no FP64'}"
evidence: [fp64]
supersedes: [KP505]
advice:
  when: fp64 and input_bits < 64
  message: "{kernel} computes in FP64 on {input_bits}-bit inputs"
  gain: headroom
regression:
  when: >
    first(
      (now.fp64 or first(now.fp64_results, 0)) and not (was.fp64 or first(was.fp64_results, 0)),
      now.float_bits == 64 and was.float_bits == 32)
  message: "{kernel} now computes in FP64 on {arch}"
expect:
  name: no-fp64
  holds: not first(fp64, float_bits == 64)
