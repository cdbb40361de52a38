"""Prefixes kept in a folder, across restarts. The format is in docs/contexts.md."""
