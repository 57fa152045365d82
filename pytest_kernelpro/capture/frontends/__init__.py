"""One way of seeing kernels for each compiler or runtime."""
