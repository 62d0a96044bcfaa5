"""Saves a run's state, checks it for damage, and restores it in any layout."""
