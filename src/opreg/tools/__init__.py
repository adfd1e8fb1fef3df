"""The commands, and what they measure, tune and report with."""
