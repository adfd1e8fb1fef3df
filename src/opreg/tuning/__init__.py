"""Config files: reading and layering them, and the search that writes them."""
