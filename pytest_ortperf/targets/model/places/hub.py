"""Models on the Hugging Face hub."""

import importlib.util
import posixpath
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from pytest_ortperf.config.model_refs import HubAddress
from pytest_ortperf.domain.errors import (
    Unobtainable,
    UsageError,
)
from pytest_ortperf.domain.text import last_lines
from pytest_ortperf.environments.virtualenvs import Environments
from pytest_ortperf.system import host
from pytest_ortperf.targets.model.files import graph_of

_DOWNLOAD_TIMEOUT_S = 4 * 3600
_DOWNLOAD_SCRIPT = """
import re, sys, time
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
repo, revision, *files = sys.argv[2:]
offline = sys.argv[1] == "True"
asks_the_hub = not (offline or constants.HF_HUB_OFFLINE)
def fetch():
    # Where the hub doesn't answer, hf_hub_download gives the copy in its cache, however old that is.
    if asks_the_hub and not re.fullmatch("[0-9a-f]{40}", revision):
        get_hf_file_metadata(hf_hub_url(repo, files[0], revision=revision or None))
    return [hf_hub_download(repo, name, revision=revision or None, local_files_only=offline) for name in files]
def retried():
    # Only recent releases of the client can retry that first request. These waits are the client's own.
    waits_s = (1, 2, 4) if asks_the_hub else ()
    for wait_s in waits_s:
        try:
            return fetch()
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", 500)
            if status < 500 and status not in (408, 429):
                raise
            time.sleep(wait_s)
    return fetch()
try:
    path = retried()[-1]
except Exception as error:
    sys.exit(" ".join(str(error).split())[:400])
sys.stdout.buffer.write(b"\\n" + path.encode())
"""


def download(wanted: HubAddress, environments: Environments, offline: bool) -> tuple[Path, HubAddress]:
    """The model in the hub's cache, with its external data, and the commit that it came from.

    huggingface_hub is no dependency: it brings pytest plugins that would slow every test run. Where it isn't installed,
    it gets an environment of its own in the cache.
    """
    address = f"hf://{wanted.repo}/{wanted.file}" + (f"@{wanted.revision}" if wanted.revision else "")
    python = sys.executable
    if importlib.util.find_spec("huggingface_hub") is None:
        try:
            python = str(host.interpreter_of(environments.provide(["huggingface-hub"])))
        except Unobtainable as error:
            raise UsageError(f"Can't fetch {address}: {error}. Run `pip install huggingface-hub`.") from None

    def fetch(revision: str | None, files: list[str]) -> Path:
        command = [python, "-c", _DOWNLOAD_SCRIPT, str(offline), wanted.repo, revision or "", *files]
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_DOWNLOAD_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            raise UsageError(f"Downloading {address} took too long. Download it first, and give its path.") from None
        if done.returncode and offline:
            raise UsageError(f"{address} isn't in the hub's cache. Run once without --ort-offline.")
        if done.returncode:
            raise UsageError(
                f"Can't download {address}: {last_lines(done.stderr.decode(errors='replace'), 1)} "
                "Check the name and revision; a private model needs HF_TOKEN. If the hub is down, --ort-offline "
                "uses the copy in its cache, which may be an older revision."
            )
        return Path(done.stdout.rpartition(b"\n")[2].decode())

    path = fetch(wanted.revision, [wanted.file])
    snapshot = path.parents[wanted.file.count("/")]  # which is named by its commit
    pinned = replace(wanted, revision=snapshot.name)
    graph = graph_of(path)
    if graph and graph.external_files:
        folder = posixpath.dirname(wanted.file)
        fetch(pinned.revision, [posixpath.normpath(posixpath.join(folder, name)) for name in graph.external_files])
    return path, pinned
