"""The back ends of serving engines."""
