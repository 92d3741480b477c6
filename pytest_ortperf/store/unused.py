"""Records whose model or test is gone. When in doubt, a record is in use."""

import functools
import os
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path

from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.store import baselines
from pytest_ortperf.store.baseline_file import BaselineFile
from pytest_ortperf.system.git import Repository, literal


def unused_records(texts: Mapping[str, BaselineFile], root: Path, repository: Repository) -> dict[str, str]:
    """Each such id, with the name of its baseline file."""
    unused: dict[str, dict[str, str]] = {}
    for name, text in texts.items():
        owner = name.removesuffix(".json")
        if os.path.isfile(root / owner):
            source = (root / owner).read_text(errors="replace") if owner.endswith(".py") else None
            own = [case_id for case_id in text if case_id.startswith(owner)]
            gone = [case_id for case_id in own if source is not None and is_test_gone(case_id[len(owner) :], source)]
            # Ids from before a move still judge the file until it has its own.
            gone += [case_id for case_id in text if own and not case_id.startswith(owner)]
        else:
            gone = list(text) if owner.endswith(".py") or _was_in_the_project(text) else []
        if gone:
            unused[owner] = dict.fromkeys(gone, name)
    # A model that git ignores is built, and may just not be built yet.
    missing = [owner for owner in unused if not os.path.isfile(root / owner)]
    in_use = repository.ignored_among(missing)
    in_use |= _judging_a_successor([owner for owner in missing if owner not in in_use], texts, repository)
    return {case_id: name for owner, ids in unused.items() if owner not in in_use for case_id, name in ids.items()}


def _judging_a_successor(missing: list[str], texts: Mapping[str, BaselineFile], repository: Repository) -> set[str]:
    """A file that moved is judged by its old records until it has its own. One of the same name may be that file."""
    if not missing:
        return set()
    listed = repository.text("ls-files", "-z", "--cached", "--others", "--exclude-standard") or ""
    unrecorded = {posixpath.basename(path) for path in listed.split("\0") if baselines.file_name(path) not in texts}
    renames = functools.cache(repository.renames)

    def has_successor(gone: str) -> bool:
        removal = repository.text("log", "-1", "--diff-filter=D", "--format=%H", "--", literal(gone))
        renamed = (renames(f"{removal}^", removal) if removal else renames("HEAD")).get(gone)
        return renamed is not None and baselines.file_name(renamed) not in texts

    return {gone for gone in missing if posixpath.basename(gone) in unrecorded or has_successor(gone)}


def _was_in_the_project(text: BaselineFile) -> bool:
    try:
        record = text.get(next(iter(text), ""))
    except UsageError:
        return False
    return record is not None and record.recipe.model_path is not None


def is_test_gone(test_id: str, source: str) -> bool:
    *classes, function = test_id.partition("[")[0].split("::")[1:] or [""]
    if any(name not in source for name in classes):
        return True
    may_inherit = "import *" in source or any(re.search(rf"class {re.escape(name)}\(", source) for name in classes)
    return not may_inherit and not re.search(rf"\b{re.escape(function)}\b", source)
