code: KP307
name: extra-copy
severity: high
cause: >
  The call copies or casts one more large tensor. That reads and writes it once more, which can cost as much as the
  kernel.
fixes:
  - pass the strides to the kernel in place of calling contiguous(), and cast inside it
example: |
  - kernel[grid](x.contiguous().float(), y, size)
  + kernel[grid](x, y, x.stride(0), size)
shows: "{copies} large cop{'y' if copies == 1 else 'ies'} a call"
evidence: [copies]
regression:
  when: now.copies > was.copies
  message: "one more large tensor is now copied or cast around {kernel}"
