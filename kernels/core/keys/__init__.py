"""Each operation's key, and the registry of them."""
