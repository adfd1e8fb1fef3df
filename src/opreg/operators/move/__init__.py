"""cat and gather."""
