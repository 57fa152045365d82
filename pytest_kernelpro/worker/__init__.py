"""Separate processes that run a kernel from a copy of the project."""
