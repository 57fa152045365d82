"""Times, work and the roofline."""
