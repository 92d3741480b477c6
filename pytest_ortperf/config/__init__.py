"""Flags, pyproject.toml and markers, made into settings and a matrix of cases."""
