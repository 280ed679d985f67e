"""The values that every layer shares, and the table. Nothing here imports torch."""
