"""RMSNorm in any mix of float dtypes, alone or after the residual add."""
