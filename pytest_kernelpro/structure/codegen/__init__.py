"""What the patterns share in writing a kernel and its launcher."""
