"""From a call to a graph, with all that the graph assumes."""
