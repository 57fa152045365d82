code: KP513
name: tail-wave
severity: high
cause: >
  A few blocks run on after the rest of the GPU has finished: a last wave that is nearly empty, or blocks with uneven
  work.
fixes:
  - use more and smaller blocks, or a number that is a multiple of the SMs
  - split the long blocks, or start them first
  - run one block on each SM, and let it take tiles from a queue
example: |
  - kernel<<<140, 1024>>>(x, y);    // on 132 SMs
  + kernel<<<1120, 128>>>(x, y);
shows: "{blocks} blocks on {multiprocessors} SMs"
evidence: [samples]
supersedes: [KP502, KP512]
advice:
  when: blocks > multiprocessors and sm_active < 0.75 and busiest < 0.7 and launch_us > 20
  message: "{kernel} leaves its SMs without work for {1 - sm_active:.0%} of the time"
  gain: min(headroom, 0.95 / sm_active)
