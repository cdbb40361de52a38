"""Quantizes a Hugging Face checkpoint."""
