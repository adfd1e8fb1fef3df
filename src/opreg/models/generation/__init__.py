"""`generate` with a captured step. `docs/generation.md` says how it behaves."""
