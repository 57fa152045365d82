code: KP505
name: math-pipe-stalls
severity: high
classes: [compute-bound, mixed]
cause: >
  Warps queue for one of the slower pipes while the fp32 pipe has room. Special functions and conversions run at an
  eighth of its rate, and integer logic at half.
fixes:
  - compute each sin, exp, log, division or conversion once, outside the loop, or get the next from a recurrence
  - move part of the work to multiply-adds, as with a polynomial
  - for integer work, divide by constants, and take index arithmetic out of the loop
example: |
  - total += __sinf(k * x);
  + next = twice_cosine * now - last;   // sin((k + 1) x)
shows: "{math_stalls + queue_stalls:.0%} of the time queueing"
evidence: [slow_pipe]
advice:
  when: slow_pipe_busy > 0.75 and math_stalls + queue_stalls > 0.15 and (slow_pipe != 'FP64' or input_bits < 64)
  message: "{kernel} keeps the {slow_pipe} pipe {slow_pipe_busy:.0%} busy"
  gain: min(headroom, slow_pipe_busy / max(issue_busy, dram_busy))
