code: KP113
name: division-in-loop
severity: high
cause: >
  A GPU has no integer division. By a constant it is a multiplication, by a 32-bit variable some 20 instructions, and in 64
  bits a call. The loop now makes more of them than its waits for memory can hide.
fixes:
  - split the index in 32 bits, and widen only the final offset
  - divide by compile-time constants, or by a multiplier that the host works out
example: |
  - const int64_t column = i % width, row = i / width;
  + const unsigned column = unsigned(i) % WIDTH, row = unsigned(i) / WIDTH;
shows: "{'integer divisions on each pass' if divisions == 'each pass' else 'no integer division in a loop'}"
evidence: [divisions]
regression:
  when: was.divisions == 'none' and now.divisions == 'each pass'
  message: "{kernel} now divides integers in software inside its loop on {arch}"
