"""Machine code for x86-64 and AArch64."""
