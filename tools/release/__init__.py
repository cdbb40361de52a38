"""Checks of the installed package."""
