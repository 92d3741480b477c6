"""What inputs and dimensions are for, going by how exporters name and lay them out."""

import re

from pytest_ortperf.domain.elements import ELEMENTS
from pytest_ortperf.targets.model.graph import Dim, Input

DEFAULT_SIZES = {
    "batch": 1,
    "sequence": 128,
    "image": 224,
    "channels": 3,
    "depth": 16,
    "audio": 16_000,
    "small": 2,
    "heads": 12,
    "head size": 64,
}

_INPUT_ROLES = [
    ("flag", r"use cache|training|\btrain\b"),
    ("cache", r"\bpast\b(?! (seq|len))|\b(kv|key|value|k|v) cache|\bcache (key|value|k|v)\b"),
    ("mask", r"\bmasks?\b"),
    ("segments", r"token type|segment ids?|\btype ids?"),
    ("positions", r"\bposition|\bpos ids?"),
    ("lengths", r"\b(seq)?(len|lens|length|lengths)\b(?! (penalty|scale))"),
    ("audio", r"audio(?! (feat|emb))|\bwav|\bpcm\b|input values|\bsamples\b|speech|\bsignal"),
    ("image", r"\bimages?\b|\bimg|pixel"),
]
_DIM_KINDS = [
    ("total", r"\btotal\b"),
    ("heads", r"\bheads\b"),
    ("head size", r"\bhead (dim|size)\b|\bcache dim\b"),
    ("past", r"\bpast\b|\bcache|\bkv\b"),
    ("batch", r"batch|^(n|b|bs)$"),
    ("image", r"height|width|^(h|w)$"),
    ("channels", r"channel|^c$"),
    ("sequence", r"seq|length|\blen\b|token|time|frame|step|phoneme|word|^(t|s|l)$"),
    ("sequence", r"\b(nodes|edges|vertices|atoms|points|boxes|rois|patches)\b"),
]


def words(name: str) -> str:
    """`inputIds:0` and `input_ids` both as words."""
    return " ".join(re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def is_anonymous(name: str) -> bool:
    """Names that a converter made up, which tie no two inputs together."""
    return re.search(r"\[\d+\]$|^unk_*\d+$|_dynamic_axes_\d+$|^(DynamicDimension|p2o\.)|_dim_?\d+$", name) is not None


def family(item: Input) -> str:
    return ELEMENTS[item.element].family if item.element in ELEMENTS else "unknown"


def role_of(item: Input) -> str | None:
    if item.role:
        return item.role
    role = next((role for role, pattern in _INPUT_ROLES if re.search(pattern, words(item.name))), None)
    if role in ("segments", "positions") and family(item) != "integer":
        return None
    if role == "lengths" and len(item.shape or ()) > 1 and (item.shape or ())[-1] != 1:
        return None
    return None if role == "cache" and len(item.shape or ()) < 3 else role


def is_of_the_encoder(item: Input) -> bool:
    return re.search("encoder|cross", words(item.name)) is not None


def kind_of(item: Input, shape: tuple[Dim, ...], axis: int) -> str:
    """What one axis of an input counts."""
    dim, rank, role = shape[axis], len(shape), role_of(item)
    name = words(dim) if isinstance(dim, str) and not is_anonymous(dim) else ""
    named = next((kind for kind, pattern in _DIM_KINDS if re.search(pattern, name)), None)
    if item.role == "cache" and rank == 4 and not isinstance(shape[2], int) and named in (None, "batch", "channels"):
        # Where the names say nothing, a cache is laid out as attention takes it.
        named = ("batch", "heads", "past", "head size")[axis]
    if role == "cache" and named not in ("batch", "heads", "head size") and axis > (shape[0] == 2):
        # An encoder's keys are as long as its output, however many tokens have been decoded.
        return "sequence" if is_of_the_encoder(item) else "past"
    is_wave = family(item) == "float" and (role == "audio" or "sample" in name) and named != "batch"
    if is_wave and axis == rank - 1 and all(not isinstance(size, int) or size <= 2 for size in shape[1:-1]):
        return "audio" if rank > 1 or role == "audio" else "batch"
    if named == "channels" and rank < 4 and role != "image":
        return "small"
    if named:
        return named
    if role == "state" and sum(not isinstance(size, int) for size in shape) == 1:
        return "batch"
    if rank == 1:
        return "batch" if role == "lengths" or family(item) == "string" else "sequence"
    is_picture = role == "image" or (rank >= 4 and role not in ("mask", "cache") and family(item) != "bool")
    channels_last = shape[-1] in (1, 3, 4) and (rank < 3 or shape[-3] not in (1, 3))
    if axis == 0 and not (is_picture and rank == 3):
        return "batch"
    if not is_picture or rank < 3:
        return "batch" if role == "cache" else "sequence"
    spatial = range(rank - 3, rank - 1) if channels_last else range(rank - 2, rank)
    if axis in spatial:
        return "image"
    return "channels" if axis == (0 if rank == 3 else 1) and not channels_last else "depth"
