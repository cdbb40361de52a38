"""What a model needs of memory, and what this machine gives."""
