"""Models on the Hugging Face hub."""

import posixpath
from dataclasses import replace
from pathlib import Path

from pytest_ortperf.config.model_refs import HubFile
from pytest_ortperf.core.errors import UsageError
from pytest_ortperf.core.text import last_lines
from pytest_ortperf.models.files import graph_of


def download(wanted: HubFile, offline: bool) -> tuple[Path, HubFile]:
    """The model in the hub's cache, with its external data, and the commit that it came from."""
    path = _download(wanted, offline)
    pinned = replace(wanted, revision=path.parents[wanted.file.count("/")].name)
    graph = graph_of(path)
    for location in graph.external_files if graph else ():
        _download(replace(pinned, file=posixpath.join(posixpath.dirname(wanted.file), location)), offline)
    return path, pinned


def _download(wanted: HubFile, offline: bool) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(wanted.repo, wanted.file, revision=wanted.revision, local_files_only=offline))
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        address = f"hf://{wanted.repo}/{wanted.file}" + (f"@{wanted.revision}" if wanted.revision else "")
        if offline:
            raise UsageError(f"{address} isn't in the hub's cache. Run once without --ort-offline.") from None
        raise UsageError(
            f"Can't download {address}: {' '.join(last_lines(str(error), 3, 200).split())} "
            "Check the name and revision; a private model needs HF_TOKEN."
        ) from None
