"""Config files: reading, checking and layering them."""
