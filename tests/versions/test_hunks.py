"""The hunks of two versions of a file, which need each other, and undoing them."""

import random

import pytest

from pytest_ortperf.versions.hunks import Source, files_without, hunks_between, needs_of


@pytest.fixture
def hunks_of(tmp_path):
    def source(side, name, text):
        if text is None:
            return Source(name, None)
        path = tmp_path / side / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return Source(name, path)

    return lambda old, new, name="a.py": hunks_between(source("old", name, old), source("new", name, new))


@pytest.mark.parametrize(
    ("old", "new", "new_lines"),
    [
        ("a = 1\nb = 2\nc = 3\n", "a = 1\nb = 5\nc = 3\n", [(1, 2)]),
        ("a = 1\nb = 2\n", "a = 3\nb = 4\n", [(0, 1), (1, 2)]),
        ("f(1)\ng(2)\n", "f(3)\ng(4)\n", [(0, 2)]),
        ("a = 1\nf()\nc = 3\n", "a = 1\nc = 3\n", [(1, 1)]),
        ("a = 1\r\nb = 2\r\n", "a = 1\nb = 3\n", [(1, 2)]),
        ("a = 1\n", "# why\n\na = 1\n", []),
        ('a = """\n"""\n', 'a = """\n# text\n"""\n', [(1, 2)]),
    ],
)
def test_where_the_hunks_lie(hunks_of, old, new, new_lines):
    assert [(hunk.new_lines.start, hunk.new_lines.stop) for hunk in hunks_of(old, new)] == new_lines


@pytest.mark.parametrize(
    ("old", "new"), [(None, "a"), ("a", None), (b"\0a", b"\0b"), ("a".encode("utf-16"), "b"), ("a\nb\n", "a\r\nc\r\n")]
)
def test_a_file_that_has_no_lines_to_compare_is_undone_as_a_whole(hunks_of, tmp_path, old, new):
    (hunk,) = hunks_of(old, new, "data")
    assert hunk.is_whole_file and files_without([hunk], tmp_path) == {"data": hunk.old.path}


def test_undoing_every_hunk_gives_the_old_file(hunks_of, tmp_path):
    generator = random.Random(0)
    for _ in range(200):
        old, new = ("\n".join(generator.choices("abcde", k=generator.randint(1, 12))) for _ in range(2))
        hunks = hunks_of(old, new, "a.txt")
        if hunks:
            assert files_without(hunks, tmp_path / "undone")["a.txt"].read_text().split() == old.split()


FILLER = "\npass\n"


@pytest.mark.parametrize(
    ("old", "new", "needs"),
    [
        (["A = 1", "f(A)"], ["B = 1", "f(B)"], {0: {1}, 1: {0}}),
        (["x = 1", "f(1)"], ["import re; x = 1", "f(re)"], {0: {1}, 1: set()}),
        (["import re; x = 1", "f(re)"], ["x = 1", "f(1)"], {0: set(), 1: {0}}),
        (["A = 1", "f(A)"], ["A = 2", "g(A)"], {0: set(), 1: set()}),
        (["def f():\n a = 1", "def g():\n b = 1"], ["def f():\n n = 1", "def g():\n n = 2"], {0: set(), 1: set()}),
        (["def f(a):\n return 1", "f(1)"], ["def f(*, a):\n return 1", "f(a=1)"], {0: {1}, 1: {0}}),
        (["def f(a):\n return 1", "f(1)"], ["def f(a, b=0):\n return 1", "f(1, 2)"], {0: {1}, 1: set()}),
        (["def f(a):\n return 1", "f(1)"], ["def f(a, b=0):\n return 1", "f(9)"], {0: set(), 1: set()}),
        (["def f(a):\n g()\n return a", "a = 1"], ["def f(b):\n g()\n return b", "a = 1"], {0: {1}, 1: {0}}),
        (["x = 1", "f(1)"], ["size = x = 1", "f('size')  # size"], {0: set(), 1: set()}),
        (["check(1)\n", "f(1)"], ["", "check(1)\nf(2)"], {0: {1}, 1: {0}}),
        (["x = g()", "f(1)"], ["g()", "x = g(); f(1)"], {0: {1}, 1: {0}}),
    ],
    ids=[
        "a rename",
        "a new import",
        "a removed import",
        "a name that stays",
        "locals of two functions",
        "a signature",
        "an optional parameter",
        "one that the call leaves out",
        "a renamed parameter",
        "a word that is no name",
        "a call that moved",
        "a definition that moved",
    ],
)
def test_which_hunks_need_each_other(hunks_of, old, new, needs):
    hunks = hunks_of(FILLER.join(old), FILLER.join(new))
    found = needs_of(hunks)
    assert {at: {hunks.index(other) for other in found[hunk] - {hunk}} for at, hunk in enumerate(hunks)} == needs
