"""The parts of a graph that there is a kernel for, one kind to a file."""
