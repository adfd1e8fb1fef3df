"""PyTorch's layer_norm and rms_norm, and their gradients."""
