"""Reading SASS, x86-64 and AArch64 code."""
