"""This folder is put on the PYTHONPATH of a user's test, so it must hold nothing but `sitecustomize`."""
