"""Watching a user's test from inside its processes, and keeping the old version to its own files.

To watch a process is to log what it uses: modules, files, children and onnxruntime's sessions. The gate writes the
settings to a file, starts the process with ../startup on its PYTHONPATH, and reads the log afterwards. Watching works
through stand-ins: functions of ours that take the place of Python's own, note what they are asked, and pass it on.

This also starts in every Python child of the test, so it imports little, and nothing that isn't Python's own. Every
watched process loads these:

    watcher.py    `Watcher`, which puts the rest in place and pauses it while calls are timed; child processes
    events.py     the settings, each kind of event, and the log
    paths.py      which paths are the project's, and where each lies in a side's own checkout
    files.py      the stand-ins for `open` and its like, and the logging of files
    imports.py    the logging of imports, and the old version's own modules
    sessions.py   the logging and overriding of sessions
    choices.py    what the code chose for a session: its providers, options and feeds

These are imported only if the settings ask for them:

    guard.py      keeps the old version to its own files, and keeps the originals of those that today's changes
    landlock.py   has Linux enforce that, for native code and children too
    tripwires.py  sees whether an edited function runs
    stacks.py     samples stacks, to explain a slowdown
    samples.py    saves some of each model's feeds
"""
