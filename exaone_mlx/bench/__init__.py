"""Times this engine and mlx-lm in turn, on the same weights."""
