code: KP401
name: far-from-roofline
severity: low
classes: [compute-bound, memory-bound, mixed]
cause: >
  The call takes well over the time that this device needs for its bytes and its matrix arithmetic. The floor counts
  each read and write once, and no scalar arithmetic, so it is a bound and not a promise. It says nothing of a call
  whose time is all such arithmetic.
fixes:
  - mend the other findings first; the search (optimize=True) looks for the rest
example: |
  @pytest.mark.kernelpro(optimize=True)
advice:
  when: time_us > 2 * floor_us and (flops or bottleneck != 'compute-bound' or time_us < 32 * floor_us)
  message: "{kernel} is {bottleneck} and takes {duration(time_us)}, where the hardware allows {duration(floor_us)}"
  gain: time_us / floor_us
