code: KP103
name: wider-operands
severity: high
classes: [compute-bound, mixed]
cause: >
  The tensor cores get wider operands than before. Each doubling halves their rate, and an upcast in the loop also
  sends every tile through registers and shared memory a second time.
fixes:
  - pass the operands to the product as they were loaded; only the accumulator needs fp32
example: |
  - total = tl.dot(a.to(tl.float32), b.to(tl.float32), total)
  + total = tl.dot(a, b, total)
shows: "{tensor_cores}"
evidence: [tensor_cores]
supersedes: [KP104, KP107, KP108, KP502, KP506, KP508]
advice:
  when: origin != 'library' and widest_operand_bits > input_bits
  message: "{kernel} widens its {input_bits}-bit inputs before multiplying them"
  gain: time_us / floor_us
regression:
  when: >
    was.newest_mma and
    (now.widest_operand_bits > was.widest_operand_bits or now.narrowest_operand_bits > was.narrowest_operand_bits
    or ('fp32' in now.tensor_cores and 'tf32' in was.tensor_cores and 'fp32' not in was.tensor_cores))
  message: "{kernel} now gives the tensor cores wider operands on {arch}"
