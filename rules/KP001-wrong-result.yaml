code: KP001
name: wrong-result
severity: critical
cause: >
  The kernel's result is further from the reference's, computed in fp64, than rounding explains. The bound is a
  multiple of the reference's own error in the kernel's data type.
fixes:
  - check masks, strides and the last partial tile, and accumulate in fp32
  - if less precision is intended, say so with precision=, or with rtol= and atol=
example: |
  @pytest.mark.kernelpro(reference=torch.matmul, precision="tf32")
