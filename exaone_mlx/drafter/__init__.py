"""An MTP layer that is kept apart from its checkpoint."""
