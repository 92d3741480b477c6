"""Files for the rows of a table. A row maps each name to its text, its bytes, a `Link`, or None for no file."""

import os
from typing import NamedTuple

from pytest_ortperf.system import files


class Link(NamedTuple):
    target: str


def write(top, contents):
    for name, content in contents.items():
        path = top / name
        files.remove(path)
        if content is None:
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Link):
            path.symlink_to(content.target)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())


def commit_then_edit(project, old, new):
    """Commit `old`, and write `new` over it. Returns the commit."""
    write(project.root, old)
    commit = project.commit()
    write(project.root, new)
    return commit


def content_of(path):
    """As a row gives it."""
    if path is None:
        return None
    if path.is_symlink():
        return Link(os.readlink(path))
    return path.read_bytes().decode()


def snapshot(top):
    """Every file and link below a folder, git's own among them."""
    paths = [path for path in top.rglob("*") if path.is_symlink() or path.is_file()]
    return {path: os.readlink(path) if path.is_symlink() else path.read_bytes() for path in paths}
