"""A shop's search in eight modules, harmless edits that its test meets, and thirty slowdowns to plant among them.

The sizes in the slowdowns were picked by timing each in a bare loop, to cost from a quarter more to about tenfold.
"""

from typing import NamedTuple

import numpy as np
import onnx.parser

FILES = {
    "pyproject.toml": "[tool.ortperf]\ncode = true\n",
    "shop/__init__.py": "",
    "shop/settings.json": '{\n  "currency": "EUR",\n  "candidates": 20,\n  "shown": 8\n}\n',
    "shop/settings.py": """\
import json
from pathlib import Path

HOME = Path(__file__).parent
SETTINGS = json.loads((HOME / "settings.json").read_text())
MAX_QUERY = 2000
""",
    "shop/text.py": r"""import re
import unicodedata
from functools import lru_cache

WORD = re.compile(r"[a-z0-9]+")

EMAIL = re.compile(r"\b[a-z0-9.]+@[a-z0-9.]+")

STOP_WORDS = frozenset([f"sku{number}" for number in range(1500)] + ["a", "and", "for", "the", "with"])

SUFFIXES = [vowel + ending for vowel in "aeiou" for ending in ("ng", "d", "s", "r", "st", "ly", "ness", "tion")]


def strip_accents(text):
    if text.isascii():
        return text
    letters = (unicodedata.normalize("NFKD", letter) for letter in text)
    return "".join(part for letter in letters for part in letter if unicodedata.category(part) != "Mn")


def clean(text):
    text = strip_accents(text).lower()
    text = EMAIL.sub(" ", text)
    return text.strip()


@lru_cache(maxsize=4096)
def stem(word):
    endings = [suffix for suffix in SUFFIXES if word.endswith(suffix)]
    return word.removesuffix(max(endings, key=len, default=""))


def split_words(text):
    words = WORD.findall(text)
    kept = [word for word in words if word not in STOP_WORDS]
    return [stem(word) for word in kept]
""",
    "shop/vocabulary.py": """\
import zlib

SIZE = 512


def word_id(word):
    return zlib.crc32(word.encode()) % SIZE


def to_ids(words):
    ids = [word_id(word) for word in words]
    if len(ids) == 0:
        raise ValueError("the query has no words")
    return ids
""",
    "shop/encoder.py": """\
import numpy as np
import onnxruntime as ort

from shop.settings import HOME


def open_session():
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    path = str(HOME / "model.onnx")
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


class Encoder:
    def __init__(self):
        self.session = open_session()

    def encode(self, ids):
        count = len(ids)
        row = np.array(ids, dtype=np.int64)
        feed = {"ids": row}
        (states,) = self.session.run(None, feed)
        vector = states[:count].mean(axis=0)
        length = np.sqrt((vector * vector).sum())
        return vector / length
""",
    "shop/catalog.py": """\
from typing import NamedTuple

COLOURS = ["red", "green", "blue", "black", "white"]
THINGS = ["jacket", "boots", "tent", "lantern", "kettle", "gloves", "rope"]


class Key(NamedTuple):
    store: int
    number: int

    def __hash__(self):
        return self.number


def make_product(number):
    colour = COLOURS[number % 5]
    title = f"{colour} {THINGS[number % 7]} for walking and camping in wet weather, with a bag and spare parts"
    sizes = [{"size": size, "left": number % size} for size in range(36, 42)]
    return {"number": number, "title": title, "price": 500 + number, "sizes": sizes}


class Catalog:
    def __init__(self, count):
        self.products = {Key(1, number): make_product(number) for number in range(count)}

    def get(self, number):
        key = Key(1, number)
        product = self.products[key]
        return product
""",
    "shop/index.py": """\
import numpy as np

SHARDS = 64
ROWS = 32

PROBES = 16


class Index:
    def __init__(self):
        random = np.random.default_rng(0)
        vectors = random.normal(size=(SHARDS, ROWS, 64))
        self.shards = vectors.astype(np.float32)
        self.size = SHARDS * ROWS

    def scores(self, vector):
        parts = []
        for probe in range(PROBES):
            parts.append(self.shards[probe % SHARDS] @ vector)
        return np.concatenate(parts)

    def nearest(self, vector, count):
        scores = self.scores(vector)
        count = min(count, len(scores) - 1)
        best = np.argpartition(-scores, count)[:count]
        numbers = [int(number) % self.size for number in best]
        return numbers
""",
    "shop/ranking.py": """\
from shop.text import clean, split_words


def overlap(wanted, title):
    return len(wanted.intersection(title.split()))


def smooth(scores, passes=2):
    for _ in range(passes):
        mean = sum(scores) / len(scores)
        scores = [0.99 * score + 0.01 * mean for score in scores]
    return scores


def rank(query, products):
    wanted = set(split_words(clean(query[:160])))
    scores = []
    for product in products:
        title = product["title"]
        scores.append(overlap(wanted, title))
    scores = smooth(scores)
    order = sorted(range(len(products)), key=lambda at: -scores[at])
    return [products[at] for at in order]
""",
    "shop/render.py": """\
import html

from shop.settings import SETTINGS


def price_tag(cents):
    return "%.2f %s" % (cents / 100, SETTINGS["currency"])


def card(product):
    title = html.escape(product["title"])
    price = price_tag(product["price"])
    sizes = [str(entry["size"]) for entry in product["sizes"] if entry["left"]]
    return "<li>" + title + ", " + price + ", " + " ".join(sizes) + "</li>"
""",
    "shop/service.py": """\
import asyncio
import itertools
import logging

from shop import ranking, render, text, vocabulary
from shop.catalog import Catalog
from shop.encoder import Encoder
from shop.index import Index
from shop.settings import MAX_QUERY, SETTINGS

log = logging.getLogger(__name__)


class Service:
    def __init__(self):
        self.encoder = Encoder()
        self.index = Index()
        self.catalog = Catalog(self.index.size)
        self.served = 0

    def search(self, query):
        self.served = self.served + 1
        query = query[:MAX_QUERY]
        words = text.split_words(text.clean(query))
        ids = vocabulary.to_ids(words)
        vector = self.encoder.encode(ids)
        wanted = SETTINGS["candidates"]
        numbers = self.index.nearest(vector, wanted)
        log.debug("found %s", numbers)
        products = [self.catalog.get(number) for number in numbers]
        ranked = ranking.rank(query, products)
        shown = SETTINGS["shown"]
        cards = (render.card(product) for product in ranked)
        return list(itertools.islice(cards, shown))

    async def stream(self, query):
        for card in self.search(query):
            await asyncio.sleep(0)
            yield card
""",
    "test_speed.py": """\
import pytest

from shop.service import Service

QUERY = (
    "Looking for a waterproof red jacket and walking boots for camping with the children in wet weather, "
    "lighter than the older model, with deeper pockets, taped seams and a folding hood. "
) * 4


@pytest.fixture
def service():
    return Service()


def test_search(benchmark, service):
    assert len(benchmark(service.search, QUERY)) == 8
""",
}
MODEL_FILE = "shop/model.onnx"


def model(layers=2):
    """Its weights are a product of two others, which onnxruntime works out once if it may optimize."""
    steps = [f"s{layer + 1} = Gemm(s{layer}, weights)" for layer in range(layers)]
    made = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        encoder (int64[words] ids) => (float[words, 64] states) {{
            weights = MatMul(left, right)
            s0 = Gather(table, ids)
            {" ".join(steps)}
            states = Tanh(s{layers})
        }}""")
    random = np.random.default_rng(0)
    for name, shape in {"table": (512, 64), "left": (64, 2048), "right": (2048, 64)}.items():
        values = random.normal(0, 0.05, shape).astype(np.float32)
        made.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return made.SerializeToString()


class Edit(NamedTuple):
    """`old` is in the file once. If it is None, `new` is the whole file."""

    file: str
    old: str | None
    new: str | bytes


def edit(module, old, new):
    return Edit(f"shop/{module}.py", old, new)


def above(module, line, new):
    return edit(module, line, f"{new}\n{line}")


def below(module, line, new):
    return edit(module, line, f"{line}\n{new}")


# Every case has these. They make ten hunks.
ALWAYS = [
    # A rename across files.
    edit("text", "def split_words(", "def tokenize("),
    edit("ranking", "import clean, split_words", "import clean, tokenize"),
    edit("ranking", "set(split_words(", "set(tokenize("),
    edit("service", "text.split_words(", "text.tokenize("),
    # A signature, with its caller.
    edit("index", "def nearest(self, vector, count):", "def nearest(self, *, near, count):"),
    edit("index", "self.scores(vector)", "self.scores(near)"),
    edit("service", "nearest(vector, wanted)", "nearest(near=vector, count=wanted)"),
    # A new import, and the line that needs it.
    edit("encoder", "import numpy as np", "import math\n\nimport numpy as np"),
    edit("encoder", "np.sqrt(", "math.sqrt("),
    # A new helper, and its call.
    above("render", "def card(product):", 'def is_in_stock(product):\n    return bool(product["sizes"])\n\n'),
    edit("render", '"<li>" + title', '("<li>" if is_in_stock(product) else "<li hidden>") + title'),
]
# A case has some of these. Each is one hunk.
SOMETIMES = [
    edit("settings", "MAX_QUERY = 2000", "MAX_QUERY = 4000"),
    edit("text", "return text.strip()", 'return text.strip(" \\t\\n")'),
    edit("vocabulary", "if len(ids) == 0:", "if not ids:"),
    edit("encoder", 'str(HOME / "model.onnx")', '(HOME / "model.onnx").as_posix()'),
    edit("catalog", '"price": 500 + number', '"price": 499 + number'),
    edit("catalog", "COLOURS[number % 5]", "COLOURS[number % len(COLOURS)]"),
    edit("index", "        return numbers\n", "        return numbers[:count]\n"),
    edit("ranking", "key=lambda at: -scores[at])", "key=scores.__getitem__, reverse=True)"),
    edit("render", '"%.2f %s" % (cents / 100, SETTINGS["currency"])', "f\"{cents / 100:.2f} {SETTINGS['currency']}\""),
    edit("service", "self.served = self.served + 1", "self.served += 1"),
]


class Case(NamedTuple):
    causes: list[list[Edit]]
    """Each cause is the edits that cost the time together."""
    partners: tuple[Edit, ...] = ()
    """They cost nothing, but work only together with a cause, as its import does."""
    setting: tuple[Edit, ...] = ()
    """Both versions have these."""
    flags: tuple[str, ...] = ()


def case(*edits, **rest):
    return Case([list(edits)], **rest)


RUN = "        (states,) = self.session.run(None, feed)"
FEED = '        feed = {"ids": row}'
FOUND = '        log.debug("found %s", numbers)'
SCORES = """\
        parts = []
        for probe in range(PROBES):
            parts.append(self.shards[probe % SHARDS] @ vector)
        return np.concatenate(parts)
"""
CHECKED = """\
def checked(function):
    signature = inspect.signature(function)

    def wrapper(*arguments):
        signature.bind(*arguments).apply_defaults()
        return function(*arguments)

    return wrapper

"""
STOCK = """\
import threading
import time
from concurrent.futures import ThreadPoolExecutor

POOL = ThreadPoolExecutor(4)
LOCK = threading.Lock()


def ask(warehouse):
    time.sleep(0.0005)
    return warehouse


def ask_all():
    return list(POOL.map(ask, range(4)))
"""
SPELLING = """\
import difflib

BRANDS = ["northway", "fjellrev", "campwell"]


def correct(word):
    return next(iter(difflib.get_close_matches(word, BRANDS, cutoff=0.9)), word)
"""
STREAM_TEST = """\
def test_stream(benchmark, service):
    benchmark(service.stream, QUERY)
"""
SEARCH_TEST = FILES["test_speed.py"][FILES["test_speed.py"].index("def test_search") :]
# The releases of the package that one case pins.
PACKAGE = "slugs"
RELEASES = {
    "1.0": "def slug(text):\n    return text.replace(' ', '-')\n",
    "2.0": "import re\n\ndef slug(text):\n    return ''.join(re.sub(r'\\W', '-', letter) for letter in text)\n",
}

REGEX = edit("text", r'r"\b[a-z0-9.]+@', r'r"[a-z0-9., ]{1,200}@')
COPY = edit("catalog", "product = self.products[key]", "product = copy.deepcopy(self.products[key])")
IMPORT_COPY = above("catalog", "from typing import NamedTuple", "import copy")

CASES = {
    "constant": case(edit("index", "PROBES = 16", "PROBES = 64")),
    "regex": case(REGEX),
    "default-argument": case(edit("ranking", "passes=2", "passes=50")),
    "removed-cache": case(edit("text", "@lru_cache(maxsize=4096)\n", "")),
    "removed-early-exit": case(edit("text", "    if text.isascii():\n        return text\n", "")),
    "decorator": case(
        above("vocabulary", "def word_id(word):", "@checked"),
        edit("vocabulary", "SIZE = 512\n", f"\n{CHECKED}\nSIZE = 512\n"),
        partners=(above("vocabulary", "import zlib", "import inspect"),),
    ),
    "lock": case(
        edit("stock", "    time.sleep(0.0005)", "    with LOCK:\n        time.sleep(0.0005)"),
        setting=(
            edit("stock", None, STOCK),
            edit("service", "render, text,", "render, stock, text,"),
            below("service", FOUND, "        stock.ask_all()"),
        ),
    ),
    "session-option": case(
        below(
            "encoder",
            "    options = ort.SessionOptions()",
            "    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL",
        )
    ),
    "padding": case(above("encoder", FEED, "        row = np.pad(row, (0, 2048 - count))")),
    "session-in-each-call": case(edit("encoder", "self.session.run(", "open_session().run(")),
    "dtype": case(edit("index", "astype(np.float32)", "astype(np.longdouble)")),
    "copy": case(COPY, partners=(IMPORT_COPY,)),
    "quadratic-concatenation": case(
        edit(
            "index",
            SCORES,
            "        found = np.empty(0)\n"
            "        for probe in range(PROBES):\n"
            "            found = np.append(found, self.shards[probe % SHARDS] @ vector)\n"
            "        return found\n",
        ),
        setting=(edit("index", "PROBES = 16", "PROBES = 400"),),
    ),
    "table-at-import": case(edit("text", "STOP_WORDS = frozenset(", "STOP_WORDS = sorted(")),
    "await": case(
        edit("service", "asyncio.sleep(0)", 'asyncio.to_thread(log.debug, "sending a card")'),
        setting=(Edit("test_speed.py", SEARCH_TEST, STREAM_TEST),),
    ),
    "logging": case(below("service", FOUND, '        log.debug(f"the query became {vector}")')),
    "settings-file": case(Edit("shop/settings.json", '"candidates": 20', '"candidates": 200')),
    "model-file": case(Edit(MODEL_FILE, None, model(layers=40))),
    "new-module": case(
        edit("spelling", None, SPELLING),
        edit("vocabulary", "[word_id(word) for", "[word_id(correct(word)) for"),
        partners=(edit("vocabulary", "import zlib\n", "import zlib\n\nfrom shop.spelling import correct\n"),),
    ),
    "inside-a-rename": case(
        edit(
            "vocabulary",
            "def to_ids(words):\n    ids = [word_id(word) for word in words]",
            "def look_up(words):\n    ids = [word_id(word) for word in words if word in sorted(words)]",
        ),
        partners=(edit("service", "vocabulary.to_ids(", "vocabulary.look_up("),),
    ),
    "two-causes": Case([[REGEX], [COPY]], partners=(IMPORT_COPY,)),
    "pinned-package": case(
        Edit("requirements.txt", f"{PACKAGE}==1.0", f"{PACKAGE}==2.0"),
        setting=(
            Edit("requirements.txt", None, f"numpy\n{PACKAGE}==1.0\n"),
            below("render", "import html", f"\nimport {PACKAGE}"),
            edit("render", 'html.escape(product["title"])', f'html.escape({PACKAGE}.slug(product["title"]))'),
        ),
    ),
    "memory": case(
        below("index", "        self.size = SHARDS * ROWS", "        self.spare = np.ones((400_000, 64), np.float32)"),
        flags=("--ort-tolerance=memory=10%",),
    ),
    "rare-stall": case(
        below("service", FOUND, "        if self.served % 25 == 0:\n            gc.collect()"),
        partners=(below("service", "import asyncio", "import gc"),),
    ),
    "sort-in-python": case(
        edit(
            "index",
            "np.argpartition(-scores, count)[:count]",
            "sorted(range(len(scores)), key=lambda at: (-scores[at], at))[:count]",
        )
    ),
    "lost-batching": case(
        edit(
            "encoder",
            RUN,
            '        states = np.vstack([self.session.run(None, {"ids": one})[0] for one in feed["ids"][:, None]])',
        )
    ),
    "moved-into-a-loop": case(
        edit("ranking", "    wanted = set(tokenize(clean(query[:160])))\n", ""),
        below("ranking", '        title = product["title"]', "        wanted = set(tokenize(clean(query[:160])))"),
        # The moved line has the new name, so it can't go back without the rest of the rename.
        partners=tuple(ALWAYS[at] for at in (0, 1, 3)),
    ),
    "weak-hash": case(edit("catalog", "return self.number", "return self.store")),
    "eager-list": case(
        edit("service", "(render.card(product) for product in ranked)", "[render.card(product) for product in ranked]"),
        setting=(Edit("shop/settings.json", '"candidates": 20', '"candidates": 300'),),
    ),
    # Undoing either one brings the speed back: the cache is too small only for keys that differ by their place.
    "slow-only-together": case(
        edit("text", "maxsize=4096", "maxsize=64"),
        edit("text", "[stem(word) for word in kept]", "[stem(word, at) for at, word in enumerate(kept)]"),
        setting=(edit("text", "def stem(word):", "def stem(word, at=0):"),),
    ),
}
