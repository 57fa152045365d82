"""Whether a candidate computes what the original does."""
