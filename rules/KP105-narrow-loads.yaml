code: KP105
name: narrow-loads
severity: high
cause: >
  Each thread loads a few bytes at a time where it could load 16. The compiler widens loads only when it can prove
  that addresses are aligned and contiguous, and that a mask holds for the whole vector. A few blocks that step through
  small tiles wait for each step whatever its width, and get no such advice.
fixes:
  - do: let a block's range run along the dimension that is contiguous in memory, and work out the other indices from it
    when: first(sector_excess > 8, coalescing == 'lost')
  - do: make the sizes that the index is divided by compile-time constants, such as tl.constexpr
    when: narrow_because == 'index' and divisions != 'none'
  - do: give each thread eight values or more, with fewer warps or a larger block
    when: narrow_because == 'few values'
  - do: load a contiguous range, and select or shuffle afterwards; a computed or gathered index hides that values lie side by side
    when: narrow_because == 'index'
  - do: the address starts from a value that is loaded, as from a table; if that is a multiple of 16, say so with tl.multiple_of, and also for any loaded length in the mask
    when: narrow_because == 'loaded offset'
  - do: let Triton specialise sizes and strides, which must be 1 or multiples of 16; pad the rows if they are not, and drop a type annotation or do_not_specialize
    when: narrow_because == 'alignment'
  - do: state what you know with tl.multiple_of and tl.max_contiguous
    when: narrow_because != 'few values'
  - do: in CUDA, load float4 or uint4 from 16-byte aligned pointers
    when: origin == 'cuda'
example: |
  - def kernel(a_ptr, a_row: tl.int64, a_col: tl.int64, ...):
  + def kernel(a_ptr, a_row, a_col, ...):
shows: "{load_bits}-bit loads{', and narrow ones' if load_bits == 128 and first(narrow_loops, 0) else ''}"
evidence: [narrow_loop, loads]
supersedes: [KP106, KP107, KP502]
advice:
  when: >
    0 < load_bits <= 16 and first(launch_us, time_us) > 10 and first(narrow_loads, 1) > 0.2
    and not first(narrow_because == 'few values' and has_loop and grid != 'fills', 0)
  message: "{kernel} loads only {load_bits} bits at a time"
  gain: min(headroom, 128 / load_bits)
regression:
  when: >
    0 < 4 * now.load_bits <= was.load_bits
    or (now.wide_loops < was.wide_loops and now.narrow_loops > was.narrow_loops and now.load_bits == 128)
  message: >
    {'a loop of ' if now.load_bits == 128 else ''}{kernel} now loads
    {'at most 32' if now.load_bits == 128 else now.load_bits} bits at a time on {arch}
expect:
  name: wide-loads
  holds: load_bits in (0, 128)
