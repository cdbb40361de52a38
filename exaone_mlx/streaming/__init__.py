"""Routed experts that stay on the disk, behind a pool of those most likely to be wanted. See docs/streaming.md."""
