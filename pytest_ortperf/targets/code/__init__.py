"""A user's own code, timed through a pytest-benchmark test."""
