"""The offline search that writes config files. Only the command line imports it."""
