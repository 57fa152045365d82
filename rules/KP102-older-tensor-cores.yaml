code: KP102
name: older-tensor-cores
severity: high
classes: [compute-bound, mixed]
cause: >
  The kernel uses an earlier generation of tensor-core instruction than this GPU has. Hopper's wgmma and
  Blackwell's tcgen05 need tiles of at least 64 rows and groups of four warps; smaller tiles fall back to mma. There is
  no newer kind for fp64, nor for int8 on sm_103.
fixes:
  - use tiles of at least 64 rows, typically 128 x 128 or 128 x 256, with 4 or 8 warps
  - in CUDA, build for sm_90a or sm_100a and use wgmma or tcgen05, most easily through CuTe
example: |
  - BLOCK_M, BLOCK_N = 32, 128
  + BLOCK_M, BLOCK_N = 128, 128
shows: "{tensor_cores}"
evidence: [tensor_cores]
supersedes: [KP502, KP506, KP511]
advice:
  when: >
    origin != 'library' and 0 < newest_mma < available_mma and 'fp64' not in tensor_cores
    and not (arch == 'sm_103' and 'int8' in tensor_cores)
  message: "{kernel} uses an older kind of tensor-core instruction than {arch} has"
  gain: headroom
regression:
  when: now.newest_mma and (now.newest_mma < was.newest_mma or now.oldest_mma < was.oldest_mma)
  message: "{kernel} fell back to an older kind of tensor-core instruction on {arch}"
expect:
  name: newest-tensor-cores
  holds: oldest_mma >= available_mma
  of: any
