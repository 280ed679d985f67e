"""A layer of routed experts: sorting, two GEMMs and a sum."""
