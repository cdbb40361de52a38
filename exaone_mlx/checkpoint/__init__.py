"""Reading the Hub's and mlx-lm's layouts, and writing mlx-lm's."""
