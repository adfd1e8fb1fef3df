"""Ops that order, find and count values."""
