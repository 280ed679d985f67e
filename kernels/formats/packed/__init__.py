"""The tiled layout that the weight formats share."""
