"""Versions of a project: finding their files, and giving each a checkout, its packages and its built parts.

A version is always held as its difference from the work tree: `Files` maps the name of each file that may differ to
the version's own form of it. A file's name is its path from the top of the repository, with forward slashes.

    work_tree.py   the user's files as they are today, and what git says of them
    history.py     searching git for old files, and writing them out
    version.py     `Version`; finding the files of a commit or a baseline; this machine's cache
    diff.py        which of those files really differ, and for Python, in which functions
    hunks.py       the hunks of a changed file, and undoing some of them
    checkout.py    the private copy of the project in which a version runs
    pins.py        which packages and which Python a version asks for
    packages.py    installing those
    building.py    making a version's built parts, in a fresh clone

Nothing here changes the work tree or git's index. Which differences matter to a test is decided in `targets/code`.
"""
