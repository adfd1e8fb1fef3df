"""Ops that read, write or add to a table where index tensors say.

`ops` reduces each to an `Access`, and `planner` chooses its class. `moves` then copies or adds
atomically, `slabs` adds atomically through fp32, and `sums` adds in a fixed order.
"""
