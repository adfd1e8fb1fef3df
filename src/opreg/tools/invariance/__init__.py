"""The proof of `invariant=True`, which `opreg check --invariant` and the tests share."""
