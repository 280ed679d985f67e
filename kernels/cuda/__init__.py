"""Compiles and launches CUDA C++, and schedules its blocks."""
