"""The fused layers around a transformer's matmuls. `docs/fused.md` describes them."""
