"""HTTP. Each protocol is a thin adapter over one stream of events."""
