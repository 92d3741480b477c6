"""One limit for all that the cache holds."""

import os

from pytest_ortperf.versions.version import Cache


def filling(name):
    def fill(path):
        path.write_bytes(bytes(1000))
        return name

    return fill


def test_models_files_and_builds_share_the_limit(project):
    cache, names = Cache(2500, spare_folder=lambda: project.outside), ["builds/a", "models/b", "code/c"]
    for used_at, name in enumerate(names):
        os.utime(cache.keep(filling(name)), (used_at, used_at))
        cache.release()
    assert [cache.get(name) is not None for name in names] == [False, True, True]


def test_what_a_run_uses_is_kept_whatever_the_limit(project):
    cache = Cache(1, spare_folder=lambda: project.outside)
    entry = cache.keep(filling("code/a"))
    cache.release()
    assert entry.exists()
