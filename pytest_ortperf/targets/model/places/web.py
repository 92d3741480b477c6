"""Models at an HTTP or HTTPS address. One may lie inside an archive, which the address names after a `#`."""

import contextlib
import functools
import hashlib
import json
import posixpath
import tempfile
import urllib.parse
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pytest_ortperf.config.model_refs import web_ref
from pytest_ortperf.domain.errors import OrtperfError, UsageError
from pytest_ortperf.domain.text import last_lines, listed
from pytest_ortperf.system import files
from pytest_ortperf.targets.model.files import ModelFiles, graph_of
from pytest_ortperf.targets.model.places.cache import ModelCache
from pytest_ortperf.worker.watch.events import MODEL_SUFFIXES

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
# A download may take as long as it needs, while it makes progress.
_SILENCE_S = 60

Tags = dict[str, str | None]
"""The ETag of each file, by its location beside the model. The model's own is empty, and comes first."""
Copy = Callable[[str, Path], None]
"""Writes the file of that name at that path."""


class NothingThere(UsageError):
    """The server has answered, and has no such file."""


def download(url: str, cache: ModelCache, offline: bool) -> ModelFiles:
    """The model, in the cache. It is downloaded again unless the server's ETags show that its files are the same."""
    name = web_ref(url).name
    remembered = files.cache_folder() / "addresses" / hashlib.sha256(url.encode()).hexdigest()
    known_tags: Tags = {}
    known = None
    with contextlib.suppress(OSError, ValueError):
        known_tags, digest = json.loads(remembered.read_bytes())
        known = cache.get(digest)
    if offline:
        if known is None:
            raise UsageError(f"{name} isn't in the cache. Run once without --ort-offline.")
        return known

    address, _, member = url.partition("#")
    address = urllib.parse.quote(address, safe="%/:=&?~+!$,;'@()*[]")
    # In order, since a new graph may no longer have the old one's files of weights.
    if known and known_tags and all(tag and tag == _tag_of(name, address, place) for place, tag in known_tags.items()):
        return known
    tags: Tags = {}
    model = cache.fetch(functools.partial(_fill, name, address, member, tags), None)
    assert model is not None
    with contextlib.suppress(OSError, OrtperfError):  # it only spares a download
        files.write_atomically(remembered, json.dumps([tags, model.digest]).encode())
    return model


def _web() -> Any:
    import aiohttp
    import fsspec

    timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_S, sock_read=_SILENCE_S)
    # With trust_env, proxies and .netrc apply. With encoded, a signed address is sent as it is.
    return fsspec.filesystem("https", encoded=True, client_kwargs={"timeout": timeout, "trust_env": True})


def _beside(address: str, location: str) -> str:
    return urllib.parse.urljoin(address, urllib.parse.quote(location))


def _tag_of(name: str, address: str, location: str) -> str | None:
    with _failing(name):
        tag: str | None = _web().info(_beside(address, location)).get("ETag")
    return tag


def _fill(name: str, address: str, member: str, tags: Tags, target: Path) -> None:
    """It adds to `tags` each file that it downloads."""

    def from_the_web(location: str, path: Path) -> None:
        tags[location] = _tag_of(name, address, location)
        with _failing(name):
            _web().get_file(_beside(address, location), str(path))

    file_name = posixpath.basename(urllib.parse.urlsplit(address).path)
    if not (member or file_name.lower().endswith(_ARCHIVE_SUFFIXES)):
        from_the_web("", target)
        _add_its_data(name, target, from_the_web)
        return
    with tempfile.TemporaryDirectory(dir=target.parent.parent) as folder:
        packed = Path(folder, file_name)
        from_the_web("", packed)
        _unpack(name, packed, member, target)


def _unpack(name: str, packed: Path, member: str, target: Path) -> None:
    """Only the model's own files are taken out, so no name in the archive decides where anything is written."""
    import fsspec

    with packed.open("rb") as file, _failing(name, "unpack"):
        archive = fsspec.filesystem("zip" if zipfile.is_zipfile(packed) else "tar", fo=file, skip_instance_cache=True)
        members = {posixpath.normpath(inner): inner for inner in archive.find("")}
        models = [inner for inner in members if inner.lower().endswith(MODEL_SUFFIXES) and "/._" not in f"/{inner}"]
        chosen = member or (models[0] if len(models) == 1 else "")
        if chosen not in members:
            raise UsageError(f"{name} must name one model after a #. The archive has: {listed(models) or 'none'}.")

        def from_the_archive(location: str, path: Path) -> None:
            inner = posixpath.normpath(posixpath.join(posixpath.dirname(chosen), location))
            archive.get_file(members[inner], str(path))

        from_the_archive(posixpath.basename(chosen), target)
        _add_its_data(name, target, from_the_archive)


def _add_its_data(name: str, model: Path, copy: Copy) -> None:
    try:
        graph = graph_of(model)
    except UsageError as error:
        raise UsageError(str(error).replace(str(model), name)) from None
    for location in graph.external_files if graph else ():
        (model.parent / location).parent.mkdir(parents=True, exist_ok=True)
        copy(location, model.parent / location)


@contextlib.contextmanager
def _failing(name: str, verb: str = "download") -> Iterator[None]:
    try:
        yield
    except OrtperfError:
        raise
    except Exception as error:  # aiohttp and each kind of archive have exceptions of their own
        cause = error.__cause__ or error  # fsspec calls every failure a missing file
        text = last_lines(str(cause), 1, 300) or type(cause).__name__
        files.check_space(text)
        if getattr(cause, "status", None) in (404, 410):
            raise NothingThere(f"Can't {verb} {name}: the server has no such file. Check the address.") from None
        raise UsageError(
            f"Can't {verb} {name}: {text}. Check the address. If the server is down, --ort-offline uses the copy in "
            "the cache."
        ) from None
