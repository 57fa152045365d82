"""Running the search on a suite of task files, and adding up what it finds."""
