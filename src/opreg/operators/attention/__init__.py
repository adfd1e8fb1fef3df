"""Attention, forward and backward, for `scaled_dot_product_attention` and `fused.attention`.

Each query sees an interval of keys: its *extent*. That follows from the call's *band* (causality,
a window, packing, a cache's length), and with a mask from a `survey` of it. A block of queries then
walks three kinds of key tile, and skips all others:

- *clear* tiles, which every query of the block sees whole;
- *edge* tiles, where the extents say who sees what;
- *general* tiles, which load the mask. Only biases and masks with holes have them.
"""
