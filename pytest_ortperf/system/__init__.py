"""The machine that the gate runs on, and the services around it.

workers.py  starting worker processes, talking to them and ending them
leases.py   taking cores and devices, so that no two timings share them
start.py    the variables and files as they were when pytest started
files.py    the cache folder, scratch space, locks and whole writes
git.py      the git commands that we need
ci.py       whether this is a CI job, and for which pull request
forges.py   comments and pull requests on GitHub and GitLab
host.py     what differs by operating system
windows.py  the part of that for Windows
"""

# It is here since start.py and workers.py both need it as pytest starts, and each is slow for the other to import.
NOT_INHERITED = ("PYTEST_CURRENT_TEST", "PYTHONINSPECT", "COV_CORE_", "COVERAGE_PROCESS_")
"""A process that we start for a model or a test gets no variable whose name begins so.

The first two belong to one process. The others start coverage.py in every Python process, which slows timed calls.
"""
