code: KP308
name: built-for-each-size
severity: high
cause: >
  One build used to serve all the test's sizes, and now each size is compiled or tuned on its own. That takes a second or
  more for every new length that real inputs bring.
fixes:
  - do: pass the size as a plain argument, not as tl.constexpr
    when: sizes == 'compiled'
  - do: take the size out of the autotuner's key, or round it up to a power of two there
    when: sizes == 'tuned'
example: |
  - def kernel(x_ptr, tokens: tl.constexpr, BLOCK: tl.constexpr):
  + def kernel(x_ptr, tokens, BLOCK: tl.constexpr):
shows: "{'one build for all sizes' if sizes == 'shared' else sizes}{'' if sizes == 'shared' else ' for each'}"
evidence: [sizes]
regression:
  when: was.sizes == 'shared' and now.sizes in ('compiled', 'tuned')
  message: "{kernel} is now {now.sizes} again for each size"
