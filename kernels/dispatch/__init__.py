"""From a call to the config that serves it."""
