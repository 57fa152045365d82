"""From a traced graph of PyTorch operators to fused Triton kernels, as source for the user's own tree."""
