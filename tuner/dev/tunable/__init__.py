"""Figures for docs/performance.md on `@tunable` kernels."""
