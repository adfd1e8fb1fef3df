"""A program's calls as data: what `opreg run --record` saves, and the other commands read."""
