code: KP004
name: proven-slowdown
severity: high
cause: >
  Timed in pairs against the commit named by --kernelpro-against, the whole confidence interval lies past the
  threshold.
fixes:
  - look at the diff against that commit; if the cost is intended, waive this rule or raise slowdown_threshold
example: |
  @pytest.mark.kernelpro(waive={"KP004": "the bounds check is worth 7%"})
