code: KP301
name: unfused-launches
severity: high
cause: >
  The call runs as many small kernels, each of which writes its result to memory for the next to read. On a CPU,
  PyTorch operators count as launches.
fixes:
  - do: drop the copies and casts around the kernel; pass it the strides in place of calling contiguous(), and cast inside it
    when: first(copies, 0) > 0
  - do: do the work of the PyTorch operators inside your kernel, so that what passes between them never reaches memory
    when: first(own_kernels, 0) > 0
  - fuse the chain with torch.compile, or into one kernel; the search (optimize=True) tries both
  - if it was fused before, restore what that path needs; attention wants four dimensions and a 16-bit type
example: |
  - F.scaled_dot_product_attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1))
  + F.scaled_dot_product_attention(q, k, v)
shows: >
  {first(launches, generated_kernels)}
  {first('launch a call' if launches == 1 else 'launches a call', 'kernel' if generated_kernels == 1 else 'kernels')}
evidence: [launches]
advice:
  when: >
    time_us > 1.5 * floor_us and (
      (launches >= 3 and operator_bytes > 2 * bytes_moved)
      or (launches > first(own_kernels, 0) > 0 and operator_bytes > 0.5 * bytes_moved
        and floor_us * operator_bytes / bytes_moved > 0.05 * time_us))
  message: >
    {kernel} moves {operator_bytes / bytes_moved + min(first(own_kernels, 0), 1):.1f} times the bytes that one fused
    kernel would
  gain: min(time_us / floor_us, operator_bytes / bytes_moved + min(first(own_kernels, 0), 1))
regression:
  when: >
    first(now.launches, now.generated_kernels)
    >= max(first(was.launches, was.generated_kernels) + 2, 2 * first(was.launches, was.generated_kernels))
  message: >
    {kernel} now takes {first(now.launches, now.generated_kernels)} {'kernels' if kernel == '(inductor)' else 'launches'},
    not {first(was.launches, was.generated_kernels)}
expect:
  name: one-launch
  holds: launches <= 1
