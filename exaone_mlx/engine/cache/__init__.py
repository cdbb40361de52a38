"""The KV caches of running sequences, and the prefixes that are kept in memory and on disk."""
