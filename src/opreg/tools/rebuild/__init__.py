"""Turn a recorded call back into a plan, or into a call that can be run."""
