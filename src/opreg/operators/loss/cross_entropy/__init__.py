"""Cross-entropy over the last dim, and its backward. Each reads the logits once."""
