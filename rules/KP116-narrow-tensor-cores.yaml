code: KP116
name: narrow-tensor-cores
severity: high
cause: >
  Each wgmma reads its left operand from shared memory again, however few columns it computes. With 32 columns or fewer,
  those reads take longer than the arithmetic.
fixes:
  - multiply by one tile of 128 or 256 columns, not by several narrow ones
example: |
  - BLOCK_M, BLOCK_N = 128, 32
  + BLOCK_M, BLOCK_N = 128, 128
shows: "wgmma of {mma_width} columns"
evidence: [tensor_cores]
regression:
  when: 0 < now.mma_width <= 32 and 4 * now.mma_width <= was.mma_width
  message: "{kernel} now uses much narrower tensor-core instructions on {arch}"
