"""A decoder's linear layers on a few tokens, with the steps around them in the same launch."""
