"""The two flows: check one test, and optimise one kernel."""
