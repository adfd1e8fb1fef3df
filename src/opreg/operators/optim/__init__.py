"""An optimizer's ops, each on whole lists of tensors."""
