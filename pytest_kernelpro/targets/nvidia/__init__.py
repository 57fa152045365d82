"""NVIDIA's cards and their machine code."""
