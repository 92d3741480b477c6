"""Timing: warm-up, turns, and runs alone."""
