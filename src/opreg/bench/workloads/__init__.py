"""One module an op or family, named after it, with its `WORKLOADS`."""
