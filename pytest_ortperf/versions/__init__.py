"""Versions of a project: finding their files, and giving each a checkout, an environment and its built parts."""
