code: KP110
name: debug-build
severity: critical
cause: The kernel was built with the optimiser off, as nvcc -G does.
fixes:
  - build with -O3, and with -lineinfo rather than -G for source lines
  - for Triton, unset DISABLE_PTXAS_OPT
example: |
  - nvcc -G kernel.cu
  + nvcc -O3 -lineinfo kernel.cu
shows: "{'unoptimised' if debug_build else 'optimised'} code"
evidence: [debug_build]
supersedes: [KP101, KP102, KP103, KP104, KP105, KP106, KP107, KP108, KP109, KP502, KP505, KP507, KP511]
advice:
  when: debug_build
  message: "{kernel} is a debug build"
  gain: headroom
regression:
  when: now.debug_build and not was.debug_build
  message: "{kernel} is now a debug build on {arch}"
expect:
  name: optimised
  holds: not debug_build
