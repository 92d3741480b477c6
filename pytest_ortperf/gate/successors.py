"""Following a model that pyproject.toml lists, once it has been renamed or replaced by another file."""

import contextlib
import os
from dataclasses import replace

from pytest_ortperf.config import model_refs
from pytest_ortperf.config.project import absolute, relative_name
from pytest_ortperf.config.settings import Settings
from pytest_ortperf.domain.errors import UsageError


def missing_models(settings: Settings) -> list[str]:
    """The entries of `models` that name one file, which doesn't exist."""
    listed = settings.entries_of_models
    files = [text for text in listed if "://" not in text and not model_refs.names_many(text, settings.root)]
    return [text for text in files if not os.path.lexists(absolute(text, settings.root))]


def successors_in(settings: Settings, base: str | None = None) -> dict[str, str]:
    """Each missing model, with the path of the file that has taken its place."""
    missing = missing_models(settings)
    if not missing:
        return {}
    from pytest_ortperf.store.baselines import find_base
    from pytest_ortperf.system.git import Repository

    repository = Repository(settings.root, settings.offline)
    if base is None:
        with contextlib.suppress(UsageError):  # which the run reports when it needs the base
            found = find_base(repository, settings.base)
            base = found.commit if found else None
    listed = {model.name for model in settings.listed_models()}
    successors = {}
    for text in missing:
        name = relative_name(absolute(text, settings.root), settings.root)
        successor = repository.successor(name, base) if name else None
        if successor and successor not in listed:  # one that is gated already keeps its own limits
            successors[text] = successor
    return successors


def with_successors(settings: Settings, base: str | None = None) -> Settings:
    """A successor gets the settings of the old file's entry too."""
    successors = successors_in(settings, base)
    models = settings.file_axes.models
    if not (models and successors):
        return settings
    models = replace(models, values=tuple(successors.get(text, text) for text in models.values))
    entries = [replace(entry, path=successors.get(entry.path, entry.path)) for entry in settings.model_settings]
    notices = [
        f"{new} is gated in place of {old}, which is gone. `ortperf init` brings the list of models up to date."
        for old, new in successors.items()
    ]
    return replace(
        settings,
        file_axes=replace(settings.file_axes, models=models),
        model_settings=tuple(entries),
        notices=(*settings.notices, *notices),
    )
