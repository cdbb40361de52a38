"""Trains the bundled toy model."""
