"""The files that users keep: configs and workloads."""
