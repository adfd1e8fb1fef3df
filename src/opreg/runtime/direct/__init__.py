"""The ops as functions, which need no `enable()`. Importing these does not import Triton."""
