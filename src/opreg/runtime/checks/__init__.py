"""Checks of kernels against native: at first use (`trial`), and under `verify` (`verifier`)."""
