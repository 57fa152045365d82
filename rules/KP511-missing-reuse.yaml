code: KP511
name: missing-reuse
severity: high
classes: [memory-bound, mixed, compute-bound]
cause: >
  The same data is loaded over and over. The caches spare DRAM the traffic, and the limit is either they or the work that
  is repeated.
fixes:
  - do: every thread repeats the same scalar steps; work on blocks of values, with tl.arange over the rows or tl.associative_scan along them
    when: origin == 'triton' and sectors_per_request <= 1
  - do: compute once what several blocks or passes now each compute from the same data, with one block for all of it or a kernel of its own
    when: origin == 'triton' and max(l1_busy, l2_busy) < 0.6
  - give each thread a tile of outputs, so that a loaded value is used many times from a register
  - load a block's tile into shared memory once; in Triton, use larger blocks
example: |
  - total += fabsf(a[k * n + i] - b[k * n + j]);          // two loads for one term
  + totals[r][c] += fabsf(rows[r] - columns[c]);          // twelve for 32
shows: "L1 at {l1_busy:.0%} and L2 at {l2_busy:.0%} of their peaks"
evidence: [loaded_sectors]
supersedes: [KP502, KP505]
advice:
  when: >
    requested_bytes > 4 * bytes_moved and dram_busy < 0.6 and tensor_busy < 0.6 and (
      l2_busy > 0.75 or (l1_busy > 0.75 and shared_traffic < 0.5)
      or (issue_busy > 0.7 and dram_busy > 0.02 and tensor_busy < 0.05 and shared_traffic < 0.5))
  message: "{kernel} asks for {requested_bytes / bytes_moved:.0f} times the bytes of its inputs and outputs"
  gain: min(headroom, requested_bytes / bytes_moved)
