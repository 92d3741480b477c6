"""Choosing a method, judging and explaining."""
