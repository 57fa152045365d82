"""Screening candidates on a Ray cluster. `driver` runs in pytest, and `node` on the cluster."""
