"""Workloads, and their measurement beside the peers. `opreg tune` uses the same clocks."""
