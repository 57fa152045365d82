code: KP003
name: not-checked
severity: high
cause: >
  Under --kernelpro-strict a marked test must be compared with its baseline in full. This one was skipped, has no
  baseline, has kernels that could not be read, or is in the baseline and did not run.
fixes:
  - resolve the reason given above; a missing baseline is recorded with --kernelpro-update
example: |
  pytest --kernelpro --kernelpro-target=sm_90 --kernelpro-update
