code: KP118
name: new-bank-conflicts
severity: high
cause: The lanes of a warp now hit different words of one shared-memory bank, and are served one after another.
fixes:
  - "pad each row by one access: a word, or 16 bytes for vectors"
  - swizzle the column with the row, as in column ^ row
example: |
  - __shared__ float tile[32][32];
  + __shared__ float tile[32][33];
shows: "about {bank_ways} pass{'' if bank_ways == 1 else 'es'} an access"
evidence: [bank_ways]
regression:
  when: 0 < 4 * was.bank_ways <= now.bank_ways
  message: "{kernel} now has bank conflicts in shared memory on {arch}"
