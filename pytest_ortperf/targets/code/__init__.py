"""A user's own code, timed through a pytest-benchmark test.

A model is one file, but a test may use any file of the project, any package and any data. So the gate first watches
what today's test uses. From that it works out what has changed for the test, and what the old version needs to run it.

From a test to its old side:

1. `group` takes the tests that are configured alike, and decides which of them to watch in one process.
2. `watched_run` runs them once, as they are today. The process logs what they import, open and run.
3. `usage` turns that log into what each test uses, and `data_files` into the files that the tests made or changed.
4. `target` makes a `CodeTarget` of each test that passed. That is what the gate holds, and it takes the next steps
   only as it is asked.
5. `changes` works out what differs from the old version for one test. For that,
   - `changed_files` says which of the changed files the test meets, and whether each is the test's or the code's;
   - `changed_packages` says which packages it uses, and which of those are installed copies of the project;
   - `built_parts` says which of its files outside git may be made from a changed file.
6. `old_version` makes the old version ready: its packages, builds, models and checkout. After each test there, it
   checks that the test used nothing of today's that differs.
7. `old_sides` chooses which version of the test runs on which version of the code. Those are the sides to time.
8. `why` finds the cause of a slowdown, and `undoing` makes the versions that prove it, starting with `suspects`.

Beneath those steps:

- `codebase` holds what all the cases of a run share, such as diffs and checkouts.
- `subject` describes one side, and starts its processes in one of the `places`. `process` drives one of them. Inside
  it run plugin/side.py and worker/watch/.
- `pytest_runs` has the data that such a process gets and gives back.
- `collecting` and `old_cases` ask pytest which cases there are, today and at another version.

Words that all these modules use:

- A file's *name* is its path from the top of a tree, with forward slashes. It is the same in the work tree and in a
  checkout. A *path* is absolute, except in a record or a message, which give it from the project's root.
- A test *meets* a changed file if it uses the file in such a way that the change may matter.
- A *tripwire* is put into an edited function during the watched run, and logs when that function first runs.
"""
