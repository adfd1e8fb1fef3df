"""Rotary position embedding of queries and keys, after an optional RMSNorm of each head."""
