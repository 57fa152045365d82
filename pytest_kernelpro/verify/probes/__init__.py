"""Calls of kinds that the test does not make. Wherever the original works, the patch has to agree with it."""
