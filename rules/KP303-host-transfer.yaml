code: KP303
name: host-transfer
severity: medium
cause: Each call copies data between the host and the GPU, over a link far slower than the GPU's own memory.
fixes:
  - create constants on the device once, or pass scalars as plain Python numbers
example: |
  - scale = torch.tensor(0.5).to(x.device, non_blocking=True)
  + scale = 0.5
shows: "{transfers} transfer{'' if transfers == 1 else 's'} a call"
evidence: [transfers]
advice:
  when: transfers > 0 and time_us > 0
  message: "{kernel} copies between host and GPU on every call"
  gain: timeline_us / max(timeline_us - transfer_us, 1)
regression:
  when: now.transfers > was.transfers
  message: "{kernel} now copies between host and GPU on every call"
expect:
  name: no-transfers
  holds: transfers == 0
