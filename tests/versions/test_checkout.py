"""What the old version's private checkout holds, and that nothing written there reaches the user's files."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from pytest_ortperf.versions.version import Version
from pytest_ortperf.worker.watch import landlock
from tests.versions.trees import Link, commit_then_edit, snapshot, write

needs_landlock = pytest.mark.skipif(not landlock.is_available(), reason="needs Landlock")


@pytest.fixture(autouse=True)
def user(project, monkeypatch):
    """The folder that has the user's home folder and temporary folder."""
    folder = project.outside / "user"
    write(folder, {"home/.config/app.ini": "mine", "home/.cache/other/entry": "mine", "tmp/left.txt": "mine"})
    project.setenv(HOME=folder / "home")
    monkeypatch.setattr(tempfile, "tempdir", str(folder / "tmp"))
    return folder


@pytest.fixture(params=[pytest.param(True, marks=needs_landlock), False], ids=["with Landlock", "without"])
def has_landlock(request, monkeypatch):
    monkeypatch.setattr(landlock, "is_available", lambda: request.param)
    return request.param


@pytest.fixture
def checkout_of(project, open_codebase):
    """Commits the files `old`, writes `new` over them, and gives that commit's checkout, which isn't filled yet."""

    def checkout(old, new):
        commit = commit_then_edit(project, old, new)
        codebase = open_codebase()
        return codebase.checkout(commit, codebase.diff(Version(commit=commit)).files)

    return checkout


def read(path):
    """What the old version finds there, through any links."""
    if path.is_dir():
        return sorted(os.listdir(path))
    return path.read_text() if path.exists() else None


# Each row has the committed files, what is then written, and what the old version finds.
HOLDS = {
    "an edited file": (
        {"pkg/a.py": "old", "pkg/b.py": "same"},
        {"pkg/a.py": "new"},
        {"pkg/a.py": "old", "pkg/b.py": "same"},
    ),
    "a removed file": ({"pkg/a.py": "old"}, {"pkg": None}, {"pkg/a.py": "old"}),
    "no added file": ({"pkg/a.py": "old"}, {"pkg/b.py": "new"}, {"pkg": ["a.py"]}),
    "no added folder": ({}, {"pkg/deep/a.py": "new"}, {"pkg": None}),
    "a folder that became a file": ({"a.py/b.py": "old"}, {"a.py": "new"}, {"a.py/b.py": "old"}),
    "a file that became a folder": ({"a": "old"}, {"a": None, "a/b.py": "new"}, {"a": "old"}),
    "a link to an edited file": ({"a.py": "old", "l": Link("a.py")}, {"a.py": "new"}, {"l": "old"}),
    "a link to a folder": ({"v/a.py": "old", "l": Link("v")}, {"v/a.py": "new"}, {"l/a.py": "old"}),
    "a link that was moved": ({"v1/a": "1", "v2/a": "2", "l": Link("v1")}, {"l": Link("v2")}, {"l/a": "1"}),
    "none of today's bytecode": (
        {"pkg/a.py": "old", ".gitignore": "__pycache__"},
        {"pkg/a.py": "new", "pkg/__pycache__/a.pyc": "new"},
        {"pkg": ["a.py"]},
    ),
    "odd names": ({"a b/é\n.py": "old"}, {"a b/é\n.py": "new"}, {"a b/é\n.py": "old"}),
}


@pytest.mark.parametrize(("old", "new", "expected"), HOLDS.values(), ids=HOLDS.keys())
def test_it_holds_the_old_form_of_what_git_tracks(project, has_landlock, checkout_of, old, new, expected):
    checkout = checkout_of(old, new)
    before = snapshot(project.root)
    checkout.fill()
    assert {name: read(checkout.top / name) for name in expected} == expected
    checkout.empty()
    assert not checkout.top.exists() and snapshot(project.root) == before


def test_an_absolute_link_into_the_project_leads_into_the_checkout(project, has_landlock, checkout_of):
    checkout = checkout_of({"a.py": "old", "l": Link(str(project.root / "a.py"))}, {"a.py": "new"})
    checkout.fill()
    assert read(checkout.top / "l") == "old"


def test_data_outside_git_is_todays_and_without_landlock_only_what_the_test_uses(project, has_landlock, checkout_of):
    checkout = checkout_of({".gitignore": "data/"}, {"data/used": "today", "data/unused": "today", ".env": "today"})
    checkout.fill()
    checkout.put_copy(str(project.root / "data/used"))
    unused = "today" if has_landlock else None
    assert [read(checkout.top / name) for name in ("data/used", "data/unused", ".env")] == ["today", unused, unused]


def test_a_copy_of_todays_file_never_replaces_the_versions_own(project, has_landlock, checkout_of):
    checkout = checkout_of({"a.py": "old"}, {"a.py": "new", "b.py": "new"})
    checkout.fill()
    for name in ("a.py", "b.py"):
        checkout.put_copy(str(project.root / name))
    assert (read(checkout.top / "a.py"), read(checkout.top / "b.py")) == ("old", None)


def test_what_todays_test_has_made_is_left_for_the_old_version_to_make(project, user, has_landlock, checkout_of):
    checkout = checkout_of({".gitignore": "*.cache"}, {"earlier.cache": "today"})
    time.sleep(0.02)  # a file's times come from a coarser clock than the run's start does
    write(project.root, {"made.cache": "today"})
    write(user, {"tmp/made.cache": "today"})
    checkout.fill()
    checkout.withhold(str(project.root / "earlier.cache"))
    assert not [*checkout.top.glob("*.cache"), *checkout.temporary.glob("*.cache")]


def test_a_fresh_clone_has_only_what_git_tracks(has_landlock, checkout_of):
    checkout = checkout_of({".gitignore": "*.so", "a.c": "old"}, {"a.c": "new", "a.so": "built", ".env": "KEY=1"})
    checkout.fill(is_a_fresh_clone=True)
    assert read(checkout.top) == [".git", ".gitignore", "a.c", "pyproject.toml"]
    assert read(checkout.top / "a.c") == "old"


@needs_landlock
def test_a_walk_finds_the_files_in_folders_outside_git(checkout_of):
    checkout = checkout_of({".gitignore": "data/"}, {"data/deep/a.txt": "today"})
    checkout.fill()
    assert "a.txt" in {name for _, _, names in os.walk(checkout.top) for name in names}


def test_it_is_a_repository_of_its_own_at_the_old_commit(project, has_landlock, open_codebase):
    commit = commit_then_edit(project, {"a.py": "old"}, {"a.py": "new"})
    project.git("tag", "v1")
    project.commit()
    codebase = open_codebase()
    checkout = codebase.checkout(commit, codebase.diff(Version(commit=commit)).files)
    before = snapshot(project.root)
    checkout.fill()

    assert checkout.top.name == project.root.name
    assert project.git("-C", checkout.top, "rev-parse", "HEAD") == commit
    assert project.git("-C", checkout.top, "describe", "--tags", "--dirty") == "v1"
    project.git("-C", checkout.top, "commit", "--allow-empty", "-m", "by the old version")
    project.git("-C", checkout.top, "tag", "-d", "v1")
    assert snapshot(project.root) == before


def test_its_variables_lead_to_its_own_folders(project, user, has_landlock, checkout_of):
    checkout = checkout_of({}, {})
    given = {
        "HOME": str(user / "home"),
        "PYTHONPATH": f"{project.root}/src:/elsewhere",
        "GIT_DIR": str(project.root / ".git"),
        "MODE": "fast",
    }
    assert checkout.variables(given, checkout.trees) == {
        "HOME": str(checkout.home if has_landlock else user / "home"),
        "PYTHONPATH": f"{checkout.top}/src:/elsewhere",
        "MODE": "fast",
        **dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(checkout.temporary)),
    }


@needs_landlock
def test_each_of_the_users_paths_has_a_place_in_it(project, user, checkout_of):
    checkout = checkout_of({}, {})
    checkout.fill()
    assert checkout.place_of(str(project.root / "pkg/a.py")) == checkout.top / "pkg/a.py"
    assert checkout.place_of(str(user / "home/.config/app.ini")) == checkout.home / ".config/app.ini"
    assert checkout.place_of(str(user / "tmp/left.txt")) == checkout.temporary / "left.txt"
    assert checkout.place_of(str(user / "other.txt")).is_relative_to(checkout.elsewhere)
    assert read(checkout.home / ".config/app.ini") == read(checkout.temporary / "left.txt") == "mine"


# Each row has a command, and whether it must succeed. Either way, it may change no file of the user's.
WRITES = {
    "to an edited file": ("echo x > a.py", True),
    "to an unchanged file": ("echo x > pkg/same.py", True),
    "through a tracked link": ("echo x > link", True),
    "to data that today's test uses": ("echo x > data/used", True),
    "a new file": ("echo x > pkg/new", True),
    "removing everything": ("rm -r ./*", True),
    "a temporary file": ('echo x > "$TMPDIR/new"', True),
    "a cache in the home folder": ('mkdir "$HOME/.cache/app"', True),
    "to other data": ("echo x > data/unused", False),
    "to a file in the home folder": ('echo x > "$HOME/.config/app.ini"', False),
    "to an earlier temporary file": ('echo x > "$TMPDIR/left.txt"', False),
}


@needs_landlock
@pytest.mark.parametrize(("command", "must_succeed"), WRITES.values(), ids=WRITES.keys())
def test_a_write_never_reaches_the_users_files(project, user, checkout_of, command, must_succeed):
    old = {"a.py": "old", "pkg/same.py": "same", "link": Link("pkg/same.py"), ".gitignore": "data/"}
    checkout = checkout_of(old, {"a.py": "new", "data/used": "today", "data/unused": "today"})

    def users_files():
        return snapshot(project.root), snapshot(user / "home"), read(user / "tmp"), read(user / "tmp/left.txt")

    before = users_files()
    checkout.fill()
    checkout.put_copy(str(project.root / "data/used"))
    done = subprocess.run(
        [*landlock.command_prefix(checkout.private_folders), "sh", "-c", command],
        cwd=checkout.top,
        env=checkout.variables(dict(os.environ), checkout.trees),
        capture_output=True,
        timeout=60,
    )
    assert done.returncode == 0 or not must_succeed, done.stderr
    assert users_files() == before


def test_without_landlock_no_link_leads_out_of_it(project, user, monkeypatch, checkout_of):
    monkeypatch.setattr(landlock, "is_available", lambda: False)
    old = {"a.py": "old", "inside": Link("a.py"), "outside": Link(str(user / "tmp/left.txt"))}
    checkout = checkout_of(old, {".env": "today"})
    checkout.fill()
    checkout.put_copy(str(project.root / ".env"))
    assert read(checkout.top / "outside") == "mine"
    for folder in checkout.private_folders:
        assert all(path.resolve().is_relative_to(folder) for path in Path(folder).rglob("*"))


def test_what_its_own_tests_write_stays_until_it_is_emptied(project, has_landlock, checkout_of):
    checkout = checkout_of({"a.py": "old"}, {"a.py": "new"})
    checkout.fill()
    checkout.put(checkout.top / "model", project.root / "a.py")
    write(checkout.top, {"a.py": "written", "model": "written"})
    checkout.fill()
    checkout.put(checkout.top / "model", project.root / "a.py")
    assert read(checkout.top / "a.py") == read(checkout.top / "model") == "written"
    checkout.empty()
    checkout.fill()
    assert (read(checkout.top / "a.py"), read(checkout.top / "model")) == ("old", None)
