"""The HTTP server. Each protocol is a thin adapter over the events of a reply."""
