"""Takes keys through search and selection, and stores the results."""
