"""Which files differ between the work tree and a commit or a baseline, and what the old version has in each."""

import shutil

import pytest

from pytest_ortperf.domain.errors import CodeNotFound
from pytest_ortperf.domain.records import CodeRecord
from pytest_ortperf.versions.version import Version
from pytest_ortperf.versions.work_tree import digest_of
from tests.versions.trees import Link, commit_then_edit, content_of, snapshot, write

OLD, NEW = "A = 1\n", "A = 2\n"
ODD_NAMES = ["a b.py", "é中.py", "-n.py", "[a]*.py", 'a"b\\c.py', "a\tb.py", "a\nb.py", ":a.py"]


def old_files(diff):
    return {name: content_of(path) for name, path in diff.files.items()}


# Each row has the committed files, what is then written, and the old version's form of each file that differs.
EDITS = {
    "nothing": ({"a.py": OLD}, {}, {}),
    "written again as it was": ({"a.py": OLD}, {"a.py": OLD}, {}),
    "edited": ({"a.py": OLD, "b.py": OLD}, {"a.py": NEW}, {"a.py": OLD}),
    "emptied": ({"a.txt": "a"}, {"a.txt": ""}, {"a.txt": "a"}),
    "added": ({}, {"pkg/a.py": NEW}, {"pkg/a.py": None}),
    "removed": ({"pkg/a.py": OLD}, {"pkg": None}, {"pkg/a.py": OLD}),
    "renamed": ({"a.py": OLD}, {"a.py": None, "b.py": OLD}, {"a.py": OLD, "b.py": None}),
    "a folder becomes a file": ({"a.py/b.py": OLD}, {"a.py": NEW}, {"a.py/b.py": OLD, "a.py": None}),
    "a file becomes a folder": ({"a": OLD}, {"a": None, "a/b.py": NEW}, {"a": OLD, "a/b.py": None}),
    "line ends": ({"a.py": OLD}, {"a.py": "A = 1\r\n"}, {}),
    "line ends in a binary": ({"a.bin": "\0\n"}, {"a.bin": "\0\r\n"}, {"a.bin": "\0\n"}),
    "ignored": ({".gitignore": "build/\n*_pb2.py"}, {"build/a.py": NEW, "a_pb2.py": NEW}, {}),
    "a link's target": ({"a": "1", "b": "1", "l": Link("a")}, {"l": Link("b")}, {"l": Link("a")}),
    "the file behind a link": ({"a": "1", "l": Link("a")}, {"a": "2"}, {"a": "1"}),
    "a link becomes a file": ({"a": "1", "l": Link("a")}, {"l": "1"}, {"l": Link("a")}),
    "a file becomes a link": ({"a": "1", "l": "1"}, {"l": Link("a")}, {"l": "1"}),
    "a new link to nothing": ({}, {"l.py": Link("nothing")}, {"l.py": None}),
    "odd names, edited": (dict.fromkeys(ODD_NAMES, OLD), dict.fromkeys(ODD_NAMES, NEW), dict.fromkeys(ODD_NAMES, OLD)),
    "odd names, added": ({}, dict.fromkeys(ODD_NAMES, NEW), dict.fromkeys(ODD_NAMES)),
}


@pytest.mark.parametrize(("old", "new", "expected"), EDITS.values(), ids=EDITS.keys())
def test_a_commit_differs_alike_whether_edits_are_unstaged_staged_or_committed(
    project, open_codebase, old, new, expected
):
    version = Version(commit=commit_then_edit(project, old, new))
    assert old_files(open_codebase().diff(version)) == expected
    project.git("add", "-A")
    assert old_files(open_codebase().diff(version)) == expected
    project.git("commit", "--allow-empty", "-m", "edit")
    assert old_files(open_codebase().diff(version)) == expected


@pytest.mark.parametrize(("name", "differs"), [("a.py", True), ("a.c", True), ("a.json", False), (".env", False)])
def test_an_untracked_file_is_new_if_it_is_code_and_else_is_data_for_both(project, open_codebase, name, differs):
    commit = commit_then_edit(project, {}, {name: NEW})
    assert open_codebase().diff(Version(commit=commit)).added == ({name} if differs else set())


def test_the_work_tree_counts_and_not_the_index(project, open_codebase):
    commit = commit_then_edit(project, {"undone.py": OLD, "untracked.py": OLD}, {"undone.py": NEW})
    project.git("add", "undone.py")
    write(project.root, {"undone.py": OLD})
    project.git("rm", "--cached", "untracked.py")
    assert old_files(open_codebase().diff(Version(commit=commit))) == {}


def executable_among(diff):
    return {name for name, path in diff.files.items() if path.stat().st_mode & 0o100}


def test_an_old_script_has_its_own_mode(project, open_codebase):
    for name in ("edited.sh", "was.sh", "was.py"):
        project.write(name, "true").chmod(0o755)
    commit = commit_then_edit(project, {"is.sh": "true"}, {"edited.sh": "false", "was.sh": "true", "was.py": "true"})
    (project.root / "is.sh").chmod(0o755)
    diff = open_codebase().diff(Version(commit=commit))
    assert diff.in_substance == ["edited.sh", "is.sh", "was.py", "was.sh"]
    assert executable_among(diff) == {"edited.sh", "was.sh", "was.py"}


def test_a_mode_is_no_difference_where_git_is_told_to_ignore_modes(project, open_codebase):
    commit = commit_then_edit(project, {"a.py": OLD}, {"a.py": "A = 1\r\n"})
    (project.root / "a.py").chmod(0o777)
    project.git("config", "core.fileMode", "false")
    assert old_files(open_codebase().diff(Version(commit=commit))) == {}


def as_recorded(codebase, commit, digests):
    code = CodeRecord(test="test_it.py::test_work", body="", commit=commit, files=digests)
    return codebase.diff(codebase.versions.as_recorded(code, brought_by=lambda: None))


def test_a_baseline_has_the_mode_that_was_not_yet_committed(project, open_codebase):
    commit = commit_then_edit(project, {"run.sh": "true"}, {})
    script = project.root / "run.sh"
    script.chmod(0o755)
    assert as_recorded(open_codebase(), commit, {"run.sh": digest_of(script)}).files == {}
    script.chmod(0o644)
    assert executable_among(as_recorded(open_codebase(), commit, {"run.sh": digest_of(script)})) == {"run.sh"}


def test_a_recorded_script_from_history_has_its_mode(project, open_codebase):
    commit = project.commit()
    script = project.write("run.sh", "true")
    script.chmod(0o755)
    digests = {"run.sh": digest_of(script)}
    commit_then_edit(project, {}, {"run.sh": "false"})
    assert executable_among(as_recorded(open_codebase(), commit, digests)) == {"run.sh"}


def test_looking_changes_nothing_and_runs_no_hook(project, open_codebase):
    commit = commit_then_edit(project, {"a.py": OLD}, {"a.py": NEW})
    project.write(".git/hooks/post-index-change", "#!/bin/sh\ntouch hooked").chmod(0o755)
    before = snapshot(project.root)
    assert open_codebase().diff(Version(commit=commit)).files
    assert snapshot(project.root) == before


def test_a_project_in_a_subfolder_sees_the_whole_repository(project, open_codebase):
    old = {"app/pyproject.toml": "", "app/a.py": OLD, "lib/b.py": OLD}
    commit = commit_then_edit(project, old, {"app/a.py": NEW, "lib/b.py": NEW})
    project.git("config", "diff.relative", "true")
    codebase = open_codebase("app")
    diff = codebase.diff(Version(commit=commit))
    assert old_files(diff) == {"app/a.py": OLD, "lib/b.py": OLD}
    assert sorted(map(codebase.work_tree.from_root, diff.files)) == ["../lib/b.py", "a.py"]


def add_a_submodule(project):
    write(project.root, {"lib/a.py": OLD, "lib/same.py": OLD})
    for command in (["init"], ["add", "-A"], ["commit", "-m", "first"]):
        project.git("-C", "lib", *command)
    project.git("init")
    project.git("submodule", "add", "./lib", "lib")


@pytest.mark.parametrize("is_committed", [False, True], ids=["edited", "at another commit"])
def test_a_submodule_differs_file_by_file(project, open_codebase, is_committed):
    add_a_submodule(project)
    commit = commit_then_edit(project, {}, {"lib/a.py": NEW, "lib/new.py": NEW})
    if is_committed:
        project.git("-C", "lib", "add", "-A")
        project.git("-C", "lib", "commit", "-m", "second")
        project.commit()
    diff = open_codebase().diff(Version(commit=commit))
    assert old_files(diff) == {"lib/a.py": OLD, "lib/new.py": None}
    assert "lib/same.py" in diff.unchanged and "lib" not in diff.unchanged


def test_the_files_of_a_submodule_that_was_added_are_new(project, open_codebase):
    without_it = project.commit()
    add_a_submodule(project)
    project.commit()
    assert "lib/a.py" in open_codebase().diff(Version(commit=without_it)).added


def commit_a_submodule_then_remove_it(project):
    """The commit that has it. It has a submodule of its own, and its name isn't its folder's."""
    add_a_submodule(project)
    write(project.root, {"lib/deep/b.py": OLD})
    for command in (["init"], ["add", "-A"], ["commit", "-m", "first"]):
        project.git("-C", "lib/deep", *command)
    project.git("-C", "lib", "submodule", "add", "./deep", "deep")
    project.git("-C", "lib", "commit", "-m", "second")
    project.git("submodule", "absorbgitdirs")
    project.git("mv", "lib", "a lib")
    commit = project.commit()
    project.git("rm", "-f", "a lib")
    project.commit()
    return commit


@pytest.mark.parametrize("in_its_place", [{}, {"a lib/a.py": NEW}, {"a lib": "a file"}], ids=["none", "files", "file"])
def test_the_files_of_a_submodule_that_was_removed_come_from_git(project, open_codebase, in_its_place):
    commit = commit_a_submodule_then_remove_it(project)
    write(project.root, in_its_place)
    project.commit()
    before = snapshot(project.root)
    codebase = open_codebase()
    found = old_files(codebase.diff(Version(commit=commit)))
    assert [found[f"a lib/{name}"] for name in ("a.py", "same.py", "deep/b.py")] == [OLD] * 3
    assert codebase.versions.lost_submodules(Version(commit=commit)) == []
    assert snapshot(project.root) == before


@pytest.mark.parametrize(("gone", "lost"), [("lib", "a lib"), ("lib/modules/deep", "a lib/deep")])
def test_a_removed_submodule_that_git_lacks_is_known_to_be_lost(project, open_codebase, gone, lost):
    commit = commit_a_submodule_then_remove_it(project)
    shutil.rmtree(project.root / ".git/modules" / gone)
    assert open_codebase().versions.lost_submodules(Version(commit=commit)) == [lost]


def test_a_commit_that_git_lacks_is_not_taken_for_unchanged(project, open_codebase):
    project.commit()
    with pytest.raises(CodeNotFound, match="123456789 can't be checked out"):
        open_codebase().diff(Version(commit="1234567890" * 4))


def test_only_edits_that_can_change_what_runs_are_of_substance(project, diff_of):
    # Each file's old text, its new text, and whether that edit is of substance.
    rows = {
        "code.py": (OLD, NEW, True),
        "comment.py": (OLD, f"# why\n{OLD}", False),
        "data.txt": ("1", "2", True),
        "notes.md": ("1", "2", False),
        "LICENSE": ("1", "2", False),
        "docs/figure.svg": ("1", "2", False),
        "docs/conf.py": (OLD, NEW, True),
        "docs/unnamed.yaml": ("1", "2", False),
        "docs/openapi.yaml": ("1", "2", True),
        "baselines/m.json": ('{"format": 3, "cases": {}}', '{"format": 3, "cases": {"a": 1}}', False),
        "baselines/scores.json": ("[1]", "[2]", True),
        "elsewhere.json": ('{"format": 3, "cases": {}}', '{"format": 3, "cases": {"a": 1}}', True),
    }
    write(project.root, {"generate.sh": "generate docs/openapi.yaml"})
    old = {name: row[0] for name, row in rows.items()}
    new = {name: row[1] for name, row in rows.items()}
    diff = diff_of(old, new)
    assert diff.files.keys() == rows.keys()
    assert diff.in_substance == sorted(name for name, row in rows.items() if row[2])


def test_a_changed_file_is_named_by_the_modules_that_may_use_it_late(diff_of):
    modules = {
        "late.py": "def f():\n    import slow\n",
        "by_name.py": "importlib.import_module('slow')\n",
        "early.py": "import slow\n",
        "namesake.py": "def f():\n    import slower\n",
        "opens.py": "def f():\n    open('words.txt')\n",
        "pkg/__init__.py": "",
    }
    changed = ["slow.py", "words.txt", "pkg/data/table.bin", "unused.txt"]
    diff = diff_of(modules | dict.fromkeys(changed, OLD), dict.fromkeys(changed, NEW))
    assert diff.named_by == {
        "slow.py": {"late.py", "by_name.py"},
        "words.txt": {"opens.py"},
        "pkg/data/table.bin": {"pkg/__init__.py"},
    }


def test_a_folder_comes_and_goes_with_its_only_file(diff_of):
    old = {"kept/deep/a.py": OLD, "gone/b.py": OLD}
    diff = diff_of(old, {"gone": None, "kept/c.py": NEW, "new/d.py": NEW})
    assert sorted(diff.entries) == [
        ("gone/b.py", "gone"),
        ("gone/b.py", "gone/b.py"),
        ("kept/c.py", "kept/c.py"),
        ("new/d.py", "new"),
        ("new/d.py", "new/d.py"),
    ]


# A baseline names a commit, and the digest of each file that was edited when it was recorded.

RECORDED = "A = 'recorded'\n"


def record_an_edit(project):
    commit = commit_then_edit(project, {"a.py": OLD, "b.py": OLD}, {"a.py": RECORDED})
    return CodeRecord("test_it.py::test_it", "0" * 16, commit, {"a.py": digest_of(project.root / "a.py")})


def files_of_the_baseline(codebase, record, brought_by=None):
    return old_files(codebase.diff(codebase.versions.as_recorded(record, lambda: brought_by)))


@pytest.mark.parametrize("kept_in", ["the work tree", "the cache", "a later commit"])
def test_a_baseline_is_its_commit_with_the_files_that_it_recorded(project, open_codebase, kept_in):
    record = record_an_edit(project)
    if kept_in == "the cache":
        open_codebase().versions.keep(record.files)
    if kept_in == "a later commit":
        project.commit()
    expected = {"b.py": OLD} if kept_in == "the work tree" else {"a.py": RECORDED, "b.py": OLD}
    write(project.root, dict.fromkeys(expected, NEW))
    assert files_of_the_baseline(open_codebase(), record) == expected


def test_a_recorded_file_that_is_nowhere_is_as_the_baselines_own_commit_has_it(project, open_codebase):
    record = record_an_edit(project)
    formatted = 'A = "recorded"\n'
    later = commit_then_edit(project, {"a.py": formatted}, {"a.py": NEW})
    assert files_of_the_baseline(open_codebase(), record, brought_by=later) == {"a.py": formatted}
    with pytest.raises(CodeNotFound, match=r"a\.py isn't in the cache or git history"):
        files_of_the_baseline(open_codebase(), record)


def test_a_commit_that_was_squashed_gives_way_to_the_one_that_brought_the_baseline(project, open_codebase):
    record = CodeRecord("test_it.py::test_it", "0" * 16, commit_then_edit(project, {"a.py": OLD}, {"a.py": RECORDED}))
    project.git("commit", "--amend", "-am", "squashed")
    write(project.root, {"a.py": NEW})
    assert files_of_the_baseline(open_codebase(), record, project.git("rev-parse", "HEAD")) == {"a.py": RECORDED}


def test_a_file_recorded_with_no_digest_is_as_it_was_next_committed(project, open_codebase):
    commit = commit_then_edit(project, {"data": "first"}, {"data": "second"})
    record = CodeRecord("test_it.py::test_it", "0" * 16, commit, {"data": None})
    assert files_of_the_baseline(open_codebase(), record) == {}
    project.commit()
    commit_then_edit(project, {"data": "third"}, {})
    assert files_of_the_baseline(open_codebase(), record) == {"data": "second"}


def test_without_git_a_baseline_has_only_its_recorded_files_and_todays_secrets(project, open_codebase):
    digests = {
        "a.py": digest_of(project.write("a.py", RECORDED)),
        "pyproject.toml": digest_of(project.root / "pyproject.toml"),
    }
    open_codebase().versions.keep(digests)
    write(project.root, {"a.py": NEW, "b.py": NEW, ".env": "KEY=1"})
    record = CodeRecord("test_it.py::test_it", "0" * 16, None, digests)
    assert files_of_the_baseline(open_codebase(), record) == {"a.py": RECORDED, "b.py": None}


@pytest.mark.parametrize("name", ["../a.py", "pkg/../../a.py", ".git/config", ".GIT/config"])
def test_a_baseline_cannot_name_a_file_outside_the_project(project, open_codebase, name):
    record = CodeRecord("test_it.py::test_it", "0" * 16, project.commit(), {name: "0" * 16})
    with pytest.raises(CodeNotFound, match="outside the repository"):
        files_of_the_baseline(open_codebase(), record)
