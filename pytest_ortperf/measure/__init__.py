"""Warm-up, turns, runs alone and profiles."""
