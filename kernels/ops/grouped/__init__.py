"""Several products in one launch: a list of groups, or stacked experts."""
