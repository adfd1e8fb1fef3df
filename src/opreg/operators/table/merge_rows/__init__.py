"""Sum the rows that share an id, in fp32 and in a fixed order, without atomics.

Sorted, equal ids form runs. One program summing a whole run would stall on a hot id, so the sorted
rows are cut into chunks, and the part of a chunk that continues a run is summed ahead. For many
rows, chunks of those partial sums are summed ahead in turn.
"""
