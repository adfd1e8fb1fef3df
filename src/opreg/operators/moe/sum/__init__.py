"""`moe_sum`: add up each token's expert outputs."""
