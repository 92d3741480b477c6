"""Finding why a test's code got slower. This runs after the verdict, and never changes it.

Both versions run once more, with their sessions traced and their stacks sampled. A call's time is split into each
model's runs, the building of sessions, and Python. Each part that gained time is then looked into.

    explain.py     the way in: chooses what to look at for the metric that failed, and ranks what is found
    profiles.py    runs that pass, and turns its samples into profiles
    models.py      splits a call into its parts, and finds why one model's runs take longer
    functions.py   finds the function that gained the time, and makes the flame graph's tree

The answer is made of the classes in `domain/causes.py`, and `report/causes.py` puts it into words.
"""
