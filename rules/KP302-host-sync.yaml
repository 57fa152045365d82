code: KP302
name: host-sync
severity: high
cause: >
  The host waits for the GPU inside the call, so no later work can be queued meanwhile, and the call cannot be
  captured in a CUDA graph.
fixes:
  - do: a blocking copy between host and GPU waits; make constants on the device once and keep them, and leave results there
    when: transfers >= host_syncs and transfer_bytes > 1024
  - keep values on the device; .item(), .cpu(), nonzero, boolean indexing and a tensor in an `if` all wait
example: |
  - assert x.max().item() < limit
  + torch._assert_async(x.max() < limit)
shows: "{host_syncs} host sync{'' if host_syncs == 1 else 's'} a call"
evidence: [host_syncs]
supersedes: [KP303]
advice:
  when: host_syncs > 0 and time_us > 0
  message: "{kernel} makes the host wait for the GPU"
  # A wait at the call's end leaves no gap of its own, but holds the next launch up.
  gain: 1 + max(sync_gap_us, 10 * host_syncs) / (timeline_us - sync_gap_us)
regression:
  when: now.host_syncs > was.host_syncs
  message: "{kernel} now makes the host wait for the GPU"
expect:
  name: no-host-syncs
  holds: host_syncs == 0
