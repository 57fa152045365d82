code: KP111
name: atomic-in-loop
severity: high
cause: >
  The loop that streams the data now updates global memory atomically on every pass. L2 applies the atomics on one
  address one at a time, where a sum in a register costs nothing.
fixes:
  - add up in a register, reduce within the block, and let one thread add the result after the loop
example: |
  - for (int i = threadIdx.x; i < size; i += blockDim.x) atomicAdd(y, x[i]);
  + for (int i = threadIdx.x; i < size; i += blockDim.x) total += x[i];
shows: "{'atomics on each pass' if atomics == 'each pass' else 'no atomics in a loop'}"
evidence: [atomics]
supersedes: [KP115]
regression:
  when: was.atomics == 'none' and now.atomics == 'each pass'
  message: "{kernel} now makes atomic updates inside its loop on {arch}"
