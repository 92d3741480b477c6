"""Baseline files, and finding an old model again."""
