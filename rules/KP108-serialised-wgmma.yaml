code: KP108
name: serialised-wgmma
severity: high
classes: [compute-bound, mixed]
cause: >
  ptxas waits for each wgmma before it issues the next (its warning C7510 and the like). It does so when the
  accumulator is touched between them, when registers run out, or when a function call is in the way.
fixes:
  - leave the accumulator alone until the wait, and inline every function in the loop
  - remove printf and assert from the kernel
  - use a smaller tile, if registers are short
example: |
  - tl.device_print("k", start)
    total = tl.dot(a, b, total)
shows: "{'serialised' if serialised_mma else 'pipelined'} wgmma"
evidence: [serialised_mma]
advice:
  when: serialised_mma
  message: "{kernel} waits after every wgmma"
  gain: headroom
regression:
  when: now.serialised_mma and not was.serialised_mma and was.newest_mma == 2
  message: "{kernel} now waits after every wgmma on {arch}"
expect:
  name: pipelined-wgmma
  holds: not serialised_mma
