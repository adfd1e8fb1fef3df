"""Choose the next token of each row of logits, with no sort.

Each filter keeps the tokens from some *floor* upwards, in the order of their *keys*: by score, and
then by id, as a stable sort has them. `floors.py` finds those. `choice.py` has the kernels that
come before and after. A row is summed in *blocks* of one size, whatever the batch.
"""
