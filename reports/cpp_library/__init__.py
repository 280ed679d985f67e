"""The `cpp-lib` format: sources/ as it stands, with the table, its kernels and their schedulers written beside it."""
