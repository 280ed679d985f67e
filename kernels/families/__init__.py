"""One folder for each main loop, with its instances."""
