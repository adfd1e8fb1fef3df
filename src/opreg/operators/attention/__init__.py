"""Attention, forward and backward, for `scaled_dot_product_attention` and `fused.attention`.

Each query sees an interval of keys: its *extent*. That follows from the call's *band* (causality,
a window, packing, a cache's length), and with a mask from a `survey` of it. A block of queries
walks the tiles of keys that its extents reach. Only *edge* tiles, which some query does not see
whole, test each key.

A query is *general* if its extent does not say all, as with a bias or a mask with holes. Only a
block with such a query loads the mask. It skips the *chunks* of keys that none of its queries sees.
"""
