code: KP106
name: narrow-stores
severity: medium
cause: >
  Each thread stores a few bytes at a time where it could store 16, because the compiler cannot prove the output's
  alignment or contiguity.
fixes:
  - let Triton specialise the output's size and strides, or state them with tl.multiple_of
  - in CUDA, store float4 or uint4 to 16-byte aligned pointers
example: |
  - @triton.jit(do_not_specialize=["out_stride"])
  + @triton.jit
shows: "{store_bits}-bit stores"
evidence: [narrow_store_sectors, stores]
supersedes: [KP502]
advice:
  when: narrow_stores > 0.4 and launch_us > 10
  message: "{kernel} stores only one or two bytes at a time"
  gain: headroom
regression:
  when: 0 < 4 * now.store_bits <= was.store_bits
  message: "{kernel} now stores {now.store_bits} bits at a time on {arch}"
expect:
  name: wide-stores
  holds: store_bits in (0, 128)
