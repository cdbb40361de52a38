"""A loaded model: starting its engine, the thread that runs it, and the way of its events to callers."""
