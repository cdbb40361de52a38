"""Quantizes a Hugging Face checkpoint. Start reading at `conversion.convert`."""
