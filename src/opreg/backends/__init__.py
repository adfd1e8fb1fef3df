"""One package a vendor, each with a `BACKEND`. They are found by listing this folder."""
