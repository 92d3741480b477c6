"""Watching a user's test from inside its processes, and keeping the old version to its own files.

This also starts in every Python child of the test, so it imports little, and nothing that isn't Python's own.
"""
