"""Unattended tuning: do what is needed, gate it, and publish."""
