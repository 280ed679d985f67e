"""The public functions, one folder for each operation."""
