"""Look rows up in a table, and sum their gradients."""
