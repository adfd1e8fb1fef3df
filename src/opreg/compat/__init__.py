"""Other libraries' interfaces, served by opreg: `from opreg.compat import flag_gems`."""
