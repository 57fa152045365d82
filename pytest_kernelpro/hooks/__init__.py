"""The pytest side: the per-test wrapper, the controller, and the pytest-benchmark adapter."""
