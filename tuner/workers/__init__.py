"""Runs measurements in other processes, local or on Ray, and survives their faults."""
