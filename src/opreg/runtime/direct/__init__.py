"""Calls of opreg's own functions, which need no `enable()`. These modules import no Triton."""
