"""What to tune, from presets, models, tables and logs."""
