code: KP101
name: scalar-fallback
severity: critical
classes: [compute-bound, mixed, latency-bound]
cause: >
  A matrix product runs as scalar multiply-adds, at a small fraction of the tensor cores' rate. The result stays
  right, so no test notices. A kernel that uses each loaded value once, or that memory limits, needs no tensor cores
  and gets no such advice, however many products it sums.
fixes:
  - keep the operands in bf16 or fp16; tl.dot and mma already accumulate in fp32
  - for fp32 operands use input_precision="tf32" or "tf32x3" rather than "ieee", if the error allows
  - in CUDA, check that no __CUDA_ARCH__ guard leaves this architecture out
example: |
  - total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
  + total = tl.dot(a, b, total)
shows: "{tensor_cores if newest_mma else 'no tensor cores'}{' and a scalar product' if newest_mma and scalar_dot != 'none' else ''}"
evidence: [scalar_dot, tensor_cores, loads]
supersedes: [KP102, KP103, KP104, KP105, KP106, KP107, KP108, KP115, KP117, KP118, KP119,
  KP501, KP502, KP503, KP506, KP507, KP508, KP510, KP511]
advice:
  when: >
    origin != 'library' and first(operand_reuse, 2) >= 2 and (bottleneck != 'latency-bound' or time_us > 100) and (
      (scalar_dot == 'matrix' and (origin != 'triton' or first(products_a_byte, 1) >= 1)) or
      (scalar_dot == 'vector' and not newest_mma and first(flops, 0) > 0 and bottleneck in ('compute-bound', 'mixed')))
  message: "{kernel} multiplies matrices without tensor cores on {arch}"
  gain: time_us / floor_us
regression:
  when: >
    was.newest_mma and (
      not now.newest_mma
      or (now.scalar_dot == 'matrix' and was.scalar_dot != 'matrix')
      or (now.scalar_dot != 'none' and now.mma_sites < was.mma_sites and was.scalar_dot == 'none'))
  message: "{kernel} no longer uses tensor cores{' for one of its products' if now.newest_mma else ''} on {arch}"
expect:
  name: tensor-cores
  holds: newest_mma > 0 and scalar_dot != 'matrix'
  of: any
