code: KP115
name: loads-in-turn
severity: high
cause: >
  Each load now waits for the store before it, where eight or more used to be under way together. The compiler may move
  a load above a store only if it knows that their pointers cannot overlap.
fixes:
  - mark the pointers __restrict__, or load all values into registers before the first store
example: |
  - __global__ void scale(const float* x, float* y)
  + __global__ void scale(const float* __restrict__ x, float* __restrict__ y)
shows: "loads {'in turn with' if load_order == 'in turn' else 'ahead of'} stores"
evidence: [load_order]
regression:
  when: was.load_order == 'ahead' and now.load_order == 'in turn'
  message: "{kernel} no longer issues its loads ahead on {arch}"
