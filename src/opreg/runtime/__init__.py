"""From `enable()` to a launch: scopes choose a profile, and patches route calls to its planners."""
