code: KP002
name: kernel-not-reached
severity: critical
cause: >
  The baseline holds a kernel that the test no longer runs, and no new kernel takes its place. Usually a condition
  now sends the call to a slower fallback, or torch.compile has given up and runs eagerly.
fixes:
  - find the condition that now chooses another path; for torch.compile, run with TORCH_LOGS=graph_breaks,recompiles
example: |
  if x.shape[-1] % 128:      # true for every size that the model uses
      return slow_fallback(x)
