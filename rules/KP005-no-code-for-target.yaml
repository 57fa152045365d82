code: KP005
name: no-code-for-target
severity: critical
cause: >
  The built file has no machine code that this GPU can run. The driver will compile its PTX at start, with none of
  the GPU's own instructions, or fail to load it.
fixes:
  - add the architecture to the build, with -gencode or TORCH_CUDA_ARCH_LIST
example: |
  nvcc -gencode=arch=compute_90a,code=sm_90a ...
