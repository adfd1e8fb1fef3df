"""Matrix products: PyTorch's dense ones, and the grouped ones of an MoE layer's experts."""
