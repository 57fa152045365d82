"""Baselines, and what counts as a regression."""
