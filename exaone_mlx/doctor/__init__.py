"""Checks and times a machine, with no download."""
