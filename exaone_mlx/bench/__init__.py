"""Measures us and mlx-lm in turn, on the same weights."""
