"""Watching a user's test from inside its processes, and keeping an old side within its own tree.

This also starts in every Python child of the test, so it imports little, and nothing that isn't Python's own.
"""
