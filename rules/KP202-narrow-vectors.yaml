code: KP202
name: narrow-vectors
severity: medium
cause: The hot loop uses narrower vectors than the processor has, usually because the build names no architecture.
fixes:
  - build with -march=x86-64-v3 or later, or ship several versions with target_clones
example: |
  - cc -O3 kernel.c
  + cc -O3 -march=x86-64-v3 kernel.c
shows: "{vector_bits}-bit vectors"
evidence: [vector_loop]
advice:
  when: arch == 'x86_64' and 0 < vector_bits < 256
  message: "{kernel} uses {vector_bits}-bit vectors, where most x86-64 processors have 256"
  gain: min(headroom, 256 / vector_bits)
regression:
  # Inductor builds for the machine that it runs on, and CI runners differ in having AVX-512.
  when: 0 < now.vector_bits < was.vector_bits and (kernel != '(inductor)' or now.vector_bits < 256)
  message: "{kernel} now uses narrower vectors on {arch}"
expect:
  name: wide-vectors
  holds: vector_bits >= (256 if arch == 'x86_64' else 128)
  of: any
