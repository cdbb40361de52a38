"""Speculative decoding: drafters propose tokens, and the model verifies them in its next pass."""
