"""Ops that are loaded only for a chip with no kernels of its own. A card keeps its native ones."""
