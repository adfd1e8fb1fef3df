"""One module an op, named after it, with its `WORKLOADS`."""
