"""What code is compiled for, and how to read the result."""
