"""From a plan and its evidence to a verdict, and from a verdict to what the run does. There is no I/O here.

answers.py     an answer for every check, and the verdict. It asks one of the next three.
replay.py      a check of a replay, by rule.py, and by screening.py where the first pairs were shared
stored.py      a check against stored times
exact.py       a check that needs no interval, such as a budget
accepted.py    how much of a slowdown a branch's update has accepted
policy.py      whether the case fails, is accepted or is written
"""
