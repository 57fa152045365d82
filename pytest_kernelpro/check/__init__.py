"""The flow for one test: watch it, diagnose what it ran, and gate that."""
