"""One folder for each weight format."""
