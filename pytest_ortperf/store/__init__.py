"""Baseline files: reading, merging and writing them, and finding the record that judges a case."""
