code: KP509
name: dram-saturated
severity: high
classes: [memory-bound, mixed]
cause: >
  DRAM runs at its peak, but much of what it moves is not the call's input or output. Only fewer bytes can make the
  kernel faster.
fixes:
  - do all the work on an element in one pass
  - order the blocks so that those that share data run together, and find it in L2
  - keep intermediate results in registers, or in a narrower type
example: |
  - moments<<<dim3(rows, 4), 256>>>(x, y);   // one pass for each power
  + moments<<<rows, 256>>>(x, y);
shows: "DRAM at {dram_busy:.0%} of its peak"
evidence: [loaded_sectors]
advice:
  when: dram_busy > 0.75 and dram_bytes > 1.5 * (bytes_moved + rewritten_bytes)
  message: "{kernel} moves {size(dram_bytes)} through DRAM for {size(bytes_moved)} of inputs and outputs"
  gain: min(headroom, dram_bytes / (bytes_moved + rewritten_bytes))
