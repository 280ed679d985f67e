"""Other libraries' kernels, one to a module. Each imports its library only when it builds a copy of the weights."""
