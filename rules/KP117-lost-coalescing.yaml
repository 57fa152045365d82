code: KP117
name: lost-coalescing
severity: high
cause: >
  The lanes of a warp used to touch neighbouring addresses, and now each has a line of the cache to itself. One request
  becomes 32, and most of what they move is thrown away.
fixes:
  - let the fastest thread index, or the last axis of a Triton tile, run along the contiguous dimension
  - if one side must be strided, transpose a tile through shared memory
example: |
  - const int row = threadIdx.x, column = threadIdx.y;
  + const int row = threadIdx.y, column = threadIdx.x;
shows: "lanes {'far apart' if coalescing == 'lost' else 'side by side'}"
evidence: [coalescing]
regression:
  when: was.coalescing == 'kept' and now.coalescing == 'lost'
  message: "{kernel} no longer coalesces its accesses on {arch}"
