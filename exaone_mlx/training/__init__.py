"""Trains the MTP layer on the model's own replies."""
