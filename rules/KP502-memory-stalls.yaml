code: KP502
name: memory-stalls
severity: medium
classes: [latency-bound, memory-bound, mixed]
cause: >
  Warps mostly wait for loads, yet no part of the memory system is full. Each thread has too few bytes in flight.
fixes:
  - do: give each block a few kilobytes of data or more, so that there are far fewer of them
    when: first(grid, 'none') == 'tiny blocks'
  - issue several independent loads before the first use, by unrolling or with a larger block of elements
  - load 16 bytes a thread
  - where an address depends on a load, fetch the next one a pass ahead
example: |
  - #pragma unroll 1
  + #pragma unroll 8
    for (int row = 0; row < rows; row++) total += x[row * width + column];
shows: "DRAM at {dram_busy:.0%} of its peak"
evidence: [memory_stalls]
advice:
  when: memory_stalls > 0.6 and busiest < 0.75 and launch_us > 20
  message: "{kernel} waits for memory {memory_stalls:.0%} of the time"
  gain: min(headroom, 0.9 / busiest)
