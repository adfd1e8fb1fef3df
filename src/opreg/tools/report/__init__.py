"""`opreg report`: what a workload's calls cost, natively and patched."""
