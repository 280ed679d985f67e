"""`tunable`, which makes anyone's kernel an operation."""
