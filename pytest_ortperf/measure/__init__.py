"""Timing any kind of target. Each module builds on those above it.

    subjects.py    one thing to time, and how its kind is best timed
    sides.py       a subject alive in a process: its load, its warm-up and its calls
    turns.py       live sides taking turns
    scores.py      from two sides' turns to a score for each metric
    traffic.py     sides under load
    alone.py       a side by itself, which gives every absolute figure
    parts.py       a decoder's prompt and steps, and a model's other branches
    pairs.py       a replay: one fresh pair of sides after another

outputs.py compares what two sides returned.
"""
