"""Real coding agents against the real server, with scripted replies."""
