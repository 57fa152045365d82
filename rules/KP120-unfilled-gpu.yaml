code: KP120
name: unfilled-gpu
severity: high
cause: >
  A large launch that filled the GPU no longer does. It has too few blocks, or shared memory leaves room for too few, or
  its blocks are so small that starting them takes longer than their work.
fixes:
  - do: launch several blocks for each SM; lift a cap on the grid, or use smaller tiles
    when: grid == 'too few blocks'
  - do: give each block a few kilobytes of data or more
    when: grid == 'tiny blocks'
  - do: ask for less shared memory, with a smaller tile or fewer stages
    when: grid == 'too much shared memory'
example: |
  - kernel[(min(rows, 64),)](x, y, rows)
  + kernel[(min(rows, 2048),)](x, y, rows)
shows: "{'a full GPU' if grid == 'fills' else grid}"
evidence: [grid]
regression:
  when: was.grid == 'fills' and now.grid not in ('fills', 'none')
  message: "{kernel} no longer fills the GPU on {arch}"
