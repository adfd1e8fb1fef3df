"""What makes a working device of a bare chip: one with no kernels of its own.

opreg's kernels are patched in as on any card. Where a card has a native kernel behind them, a bare
chip has `fallback.py`, which takes the call apart into others. Nothing here is imported for a card.
"""
