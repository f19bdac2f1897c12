"""Measured tuning results, a folder for each CPU."""
