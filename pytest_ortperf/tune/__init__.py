"""The search for the fastest configuration of a model, and for the fastest file that is still right.

space.py      the configurations that may be tried
search.py     which of them to measure next, and which to pick
measuring.py  measuring a few of them in turns
quality.py    whether one is still right
files.py      the model files that take part, and the feeds that they get
variants.py   making further files from the first
results.py    the entries of latencies.json
programs.py   best.py and make_best.py
gating.py     the flags, settings and markers of a configuration
"""
