"""The folder of a search's results. Only what an earlier search wrote there is ever replaced."""

import csv
import io
import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.project import absolute
from pytest_ortperf.config.settings import check_not_read
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.report import table
from pytest_ortperf.report.document import write_text
from pytest_ortperf.system.files import sha256_of, write_atomically
from pytest_ortperf.targets.model.inputs.real_inputs import Feed
from pytest_ortperf.tune import results, variants
from pytest_ortperf.tune.files import variant_path

_FILES = ("inputs.npz", "best.py", "latencies.json", "latencies.txt", "report.html")
_BESIDE_THE_VARIANTS = ("make_best.py", "calibration.npz")
# It lists what a search has put among the variants, in the format of sha256sum.
_DIGESTS = "SHA256SUMS"
_HEADING = "# Made by ortperf tune --variants."


class ResultFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.variants = absolute(path, Path.cwd()) / "variants"
        self._listed: list[str] = []

    def check(self, read: Iterable[Path]) -> None:
        """`read` are the files and folders that the search reads."""
        paths = [self.path / name for name in _FILES]
        check_not_read([("--result", path) for path in paths], read)
        if not (self.path / "latencies.json").exists():
            _refuse_any_of(paths)

    def check_holds_no_search(self) -> None:
        if (self.path / "best.py").exists():
            raise UsageError(
                f"--measure-only would replace the search's results in {self.path}. Give another --result."
            )

    def check_variants(self, reference: ModelRef, in_use: Iterable[Path]) -> None:
        """`in_use` are the models that this search races, or that the project gates."""
        earlier = self._earlier_variants()
        for path in in_use:
            if path.exists() and any(path.samefile(variant) for variant in earlier):
                raise UsageError(
                    f"--variants would replace {path}, which is raced or gated. Move it out of {self.variants}, or "
                    "give another --result."
                )
        names = [name for variant in variants.USUAL for name in (variant.name, variant.mixed(["any"]).name)]
        paths = [variant_path(self.variants, reference, name) for name in names]
        paths += [self.variants / name for name in _BESIDE_THE_VARIANTS]
        _refuse_any_of(path for path in paths if path not in earlier)
        listing = self.variants / _DIGESTS
        if listing.is_file() and not listing.read_bytes().startswith(_HEADING.encode()):
            _refuse_any_of([listing])

    def _earlier_variants(self) -> list[Path]:
        """Those that are still as a search made them."""
        listing = self.variants / _DIGESTS
        if not listing.is_file():
            return []
        lines = set(listing.read_text(encoding="utf-8", errors="replace").splitlines())
        return [path for path in self.variants.iterdir() if path.is_file() and _line_for(path) in lines]

    def make(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"--result: can't make the folder {self.path}: {error.strerror}. Name another.") from None

    def remove_earlier_results(self) -> None:
        """Only files that an earlier search lists as its own."""
        try:
            earlier_entries = json.loads((self.path / "latencies.json").read_bytes())
            stems = [results.file_stem(entry["name"]) for entry in earlier_entries]
        except (OSError, ValueError, KeyError, TypeError):
            return
        names = ["best.py", *(f"profile_{stem}.{kind}" for stem in stems for kind in ("json", "tsv"))]
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def keep_variants(self, made: Mapping[Path, Path]) -> None:
        """`made` has each variant's place here, with its file in the scratch folder."""
        for path in self._earlier_variants():
            path.unlink()
        self.variants.mkdir(exist_ok=True)
        for path, source in made.items():
            shutil.copyfile(source, path)
            self._list(path)

    def keep_the_maker(self, source: str) -> None:
        write_text(self.variants / "make_best.py", source)
        self._list(self.variants / "make_best.py")

    def keep_calibration(self, feeds: Sequence[Feed]) -> list[str] | None:
        names = self.save_feeds("variants/calibration.npz", feeds)
        if names is not None:
            self._list(self.variants / "calibration.npz")
        return names

    def _list(self, path: Path) -> None:
        self._listed.append(_line_for(path))
        write_text(self.variants / _DIGESTS, "\n".join([_HEADING, *self._listed, ""]))

    def save_feeds(self, name: str, feeds: Sequence[Feed]) -> list[str] | None:
        """All their arrays in order, in one .npz file. Returns the inputs' names, or None if numpy can't hold them."""
        arrays = [value for feed in feeds for value in feed.values()]
        are_plain = all(isinstance(value, np.ndarray) and value.dtype.kind in "biufO" for value in arrays)
        if not are_plain or any(list(feed) != list(feeds[0]) for feed in feeds):
            return None
        saved = io.BytesIO()
        np.savez(saved, *(value.astype(str) if value.dtype.kind == "O" else value for value in arrays))
        write_atomically(self.path / name, saved.getvalue())
        return list(feeds[0])

    def save_profile(self, name: str, rows: Iterable[Sequence[object]]) -> None:
        text = io.StringIO()
        writer = csv.writer(text, delimiter="\t", lineterminator="\n")
        writer.writerow(["node", "operator", "provider", "runs", "microseconds"])
        for row in rows:
            writer.writerow([table.as_text(cell) for cell in row])
        write_text(self.path / f"profile_{name}.tsv", text.getvalue())


def _line_for(path: Path) -> str:
    return f"{sha256_of(path)}  {path.name}"


def _refuse_any_of(paths: Iterable[Path]) -> None:
    for path in paths:
        if os.path.lexists(path):
            raise UsageError(
                f"--result would overwrite {path}, which is not from an earlier search, or has changed since. "
                "Move it away, or give another folder."
            )
