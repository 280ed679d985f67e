"""How a checkpoint was quantised, from its config files. Nothing here imports torch."""
