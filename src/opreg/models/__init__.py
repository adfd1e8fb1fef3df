"""What opreg does for `transformers` models."""
