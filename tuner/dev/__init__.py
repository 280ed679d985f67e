"""Tools for those who work on gemmtune."""
