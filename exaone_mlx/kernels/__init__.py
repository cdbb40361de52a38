"""Fused GPU kernels for short passes, and the trials that decide whether a machine uses them."""
