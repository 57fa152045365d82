"""The flow for one function: search for candidates, screen them, and verify the best."""
