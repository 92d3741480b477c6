"""How two versions of a Python file differ. docs/rules.md says which tests each kind of edit has measured."""

import pytest

from pytest_ortperf.versions.diff import edit_between

F = "def f(x):\n    return x\n"
G = "def g(x):\n    return -x\n"
TEST = "def test_a():\n    assert 1\n"
CLASS = "class A:\n    def m(self):\n        return 1\n"
METHOD = "    def n(self):\n        return 2\n"
NESTED = "def f():\n    def inner():\n        return 1\n    return inner\n"
PROPERTY = "class A:\n    @property\n    def p(self): return 1\n    @p.setter\n    def p(self, v): self.v = 2\n"


def edit(old, new):
    return edit_between(*(source if isinstance(source, bytes) else source.encode() for source in (old, new)))


def table(rows):
    return pytest.mark.parametrize("row", rows.values(), ids=rows.keys())


@table(
    {
        "nothing": (F, F),
        "a comment": (F, "# why\ndef f(x):  # here\n    return x\n"),
        "blank lines": (F + G, f"\n\n{F}\n\n{G}"),
        "indentation": (F, "def f(x):\n\treturn x\n"),
        "brackets and wrapping": (F, "def f(\n    x,\n):\n    return (\n        x\n    )\n"),
        "quotes": ("A = 'ab'", 'A = "a" "b"'),
        "the spelling of a number": ("A = 1000", "A = 1_000"),
        "a needless pass": (F, "def f(x):\n    pass\n    return x\n"),
        "CRLF": (F, F.replace("\n", "\r\n")),
        "CRLF inside a string": ("A = '''a\nb'''\n", "A = '''a\r\nb'''\r\n"),
        "no last line end": (F, F.rstrip()),
        "a byte order mark": (F, b"\xef\xbb\xbf" + F.encode()),
        "another encoding": ("A = 'é'\n", "# coding: latin-1\nA = 'é'\n".encode("latin-1")),
        "an escape that Python warns of": ("A = '\\d'\n", "A = r'\\d'\n"),
    }
)
@pytest.mark.filterwarnings("error")
def test_comments_and_layout_are_no_change(row):
    found = edit(*row)
    assert found.is_cosmetic and not found.docstrings


@table(
    {
        "of a module": (F, f'"""Why."""\n{F}'),
        "of a function": ("def f():\n    'a'\n    return 1\n", "def f():\n    'b'\n    return 1\n"),
        "of a class": ("class A:\n    'a'\n", "class A:\n    'b'\n"),
        "of a constant": ("A = 1\n", "A = 1\n'Why.'\n"),
        "removed": ("def f():\n    'a'\n", "def f():\n    pass\n"),
        "moved to another function": ("def f(): 'a'\ndef g(): pass\n", "def f(): pass\ndef g(): 'a'\n"),
    }
)
def test_a_docstring_counts_only_for_code_that_reads_it(row):
    found = edit(*row)
    assert found.is_cosmetic and found.docstrings


@table(
    {
        "a statement": (F + G, F.replace("return x", "return x + 1") + G, {"f"}),
        "two functions": (F + G, (F + G).replace("return", "return 2 *"), {"f", "g"}),
        "1 to 1.0": ("def f(): return 1", "def f(): return 1.0", {"f"}),
        "1 to True": ("def f(): return 1", "def f(): return True", {"f"}),
        "space in a string": ("def f(): return 'a b'", "def f(): return 'a  b'", {"f"}),
        "a line leaves a loop": ("def f():\n for x in y:\n  a()\n  b()", "def f():\n for x in y:\n  a()\n b()", {"f"}),
        "an async function": ("async def f(): await a()", "async def f(): await b()", {"f"}),
        "a generator": ("def f(): yield 1", "def f(): yield 2", {"f"}),
        "a method": (CLASS + METHOD, CLASS.replace("1", "3") + METHOD, {"A.m"}),
        "a method of an inner class": (
            "class A:\n class B:\n  def m(s): a",
            "class A:\n class B:\n  def m(s): b",
            {"A.B.m"},
        ),
        "a function after a class": (CLASS + F, CLASS + F.replace("return x", "return 0"), {"f"}),
        "a getter": (PROPERTY, PROPERTY.replace("1", "3"), {"A.p"}),
        "a setter": (PROPERTY, PROPERTY.replace("2", "3"), {"A.p"}),
        "a nested function": (NESTED, NESTED.replace("1", "2"), {"f.<locals>.inner"}),
        "around a nested function": (NESTED, NESTED.replace("return inner", "return None"), {"f"}),
        "a lambda in it": ("def f(): return lambda: 1", "def f(): return lambda: 2", {"f"}),
        "an import in it": ("def f(): import a", "def f(): import b", {"f"}),
        "a decorated function": (f"@cache\n{F}", f"@cache\n{F}".replace("return x", "return 0"), {"f"}),
        "one of two definitions": (
            "if a:\n def f(): b\nelse:\n def f(): c",
            "if a:\n def f(): z\nelse:\n def f(): c",
            {"f"},
        ),
        "a plain default": ("def f(x=1): pass", "def f(x=2): pass", {"f"}),
        "a new parameter": (F, F.replace("(x)", "(x, y=None)"), {"f"}),
    }
)
def test_an_edit_to_a_function_counts_only_for_tests_that_run_it(row):
    old, new, functions = row
    found = edit(old, new)
    assert (found.functions, found.outline, found.is_cosmetic) == (functions, False, False)
    assert not (found.added or found.tests)


@table(
    {
        "a constant": ("A = 1", "A = 2"),
        "a new constant": (F, f"A = 1\n{F}"),
        "a new import": (F, f"import os\n{F}"),
        "another import": ("import json", "import ujson as json"),
        "the order of imports": ("import a\nimport b", "import b\nimport a"),
        "a call": ("setup(1)", "setup(2)"),
        "an f-string that calls": ("f'{a()}'", "f'{b()}'"),
        "a lambda": ("f = lambda: 1", "f = lambda: 2"),
        "an attribute of a class": ("class A:\n    n = 1", "class A:\n    n = 2"),
        "a base class": (CLASS, CLASS.replace("A:", "A(B):")),
        "a new class": (F, F + CLASS),
        "a decorator of a class": (CLASS, f"@dataclass\n{CLASS}"),
        "a new decorator": (F, f"@cache\n{F}"),
        "a decorator removed": (f"@cache\n{F}", F),
        "a decorator's argument": (f"@lru_cache(9)\n{F}", f"@lru_cache(0)\n{F}"),
        "a method becomes a property": (CLASS, CLASS.replace("    def", "    @property\n    def")),
        "a default that is computed": ("def f(x=load(1)): pass", "def f(x=load(2)): pass"),
        "a default that a decorator sees": ("@route\ndef f(x=1): pass", "@route\ndef f(x=2): pass"),
        "a function becomes a generator": (F, F.replace("return", "yield")),
        "a function becomes async": (F, f"async {F}"),
        "a function is removed": (F + G, F),
        "a function is renamed": (F, F.replace("def f", "def h")),
        "a method is removed": (CLASS + METHOD, CLASS),
        "a method moves to another class": (f"{CLASS}{METHOD}class B:\n    pass\n", f"{CLASS}class B:\n{METHOD}"),
        "a function moves past a statement": (f"from a import f\n{F}", f"{F}from a import f\n"),
        "a new function that a decorator registers": (F, f"{F}@app.get('/')\n{G}"),
        "a new function whose default is computed": (F, f"{F}def g(x=load()): pass"),
        "a new special method": (CLASS, f"{CLASS}    def __len__(self): return 0"),
        "a new method that a base class may look for": (
            CLASS.replace("A:", "A(B):"),
            CLASS.replace("A:", "A(B):") + METHOD,
        ),
        "a new method of a decorated class": (f"@register\n{CLASS}", f"@register\n{CLASS}{METHOD}"),
        "a new hook of pytest's": (F, f"{F}def pytest_configure(config): pass"),
        "a new fixture": (TEST, f"{TEST}@pytest.fixture(autouse=True)\n{G}"),
        "everything is removed": (F, ""),
        "a syntax error today": (F, "def f(x:\n"),
        "a syntax error in the old version": ("print 'a'\n", "print('a')\n"),
        "bytes that aren't UTF-8": ("A = 'é'", "A = 'é'".encode("latin-1")),
        "the same bytes in another encoding": ("A = 'é'\n", "# coding: latin-1\nA = 'é'\n"),
        "a zero byte": (F, F + "\0"),
        "too deep to read": ("A = 1", "A = " + "1 + " * 2000 + "1"),
    }
)
def test_any_other_edit_counts_for_every_test_that_imports_the_module(row):
    found = edit(*row)
    assert found.outline and not found.is_cosmetic


@table(
    {
        "at the end": (F, F + G, "g"),
        "at the start": (F, G + F, "g"),
        "in an empty file": ("", G, "g"),
        "async": (F, f"{F}async {G}", "g"),
        "a method": (CLASS, CLASS + METHOD, "A.n"),
        "a static method": (CLASS, f"{CLASS}    @staticmethod\n{METHOD}", "A.n"),
        "a first method": ("class A:\n    pass\n", CLASS, "A.m"),
        "after a class with a base": ("class A(B): pass\n", f"class A(B): pass\n{G}", "g"),
        "nested, and named like a test": (F, "def f(x):\n    def test(): pass\n    return x\n", "f.<locals>.test"),
    }
)
def test_a_new_function_changes_nothing_until_it_is_called(row):
    old, new, name = row
    found = edit(old, new)
    assert (found.added, found.functions, found.outline, found.tests) == ({name}, {name}, False, set())


@table(
    {
        "its body": (TEST + F, TEST.replace("1", "2") + F, {"test_a"}, set()),
        "a new marker": (TEST, f"@pytest.mark.ort_code\n{TEST}", {"test_a"}, set()),
        "its parameters": (
            f"@pytest.mark.parametrize('n', [1])\n{TEST}",
            f"@pytest.mark.parametrize('n', [2])\n{TEST}",
            {"test_a"},
            set(),
        ),
        "its fixtures": (TEST, TEST.replace("()", "(index)"), {"test_a"}, set()),
        "a new one": (TEST, TEST + TEST.replace("_a", "_b"), {"test_b"}, set()),
        "a new one in a class": ("class T(Base): pass", "class T(Base):\n def test_b(s): pass", {"T.test_b"}, set()),
        "removed": (TEST + F, F, set(), {"test_a"}),
        "renamed": (TEST, TEST.replace("_a", "_b"), {"test_b"}, {"test_a"}),
    }
)
def test_an_edit_to_one_test_leaves_the_others_alone(row):
    old, new, edited, gone = row
    found = edit(old, new)
    assert (found.tests, found.functions, found.tests_gone, found.outline) == (edited, edited, gone, False)


def test_functions_that_swap_places_are_not_edited():
    assert not edit(F + G, G + F).functions


def test_each_kind_of_edit_is_seen_beside_the_others():
    found = edit(f"A = 1\n{F}{TEST}", f"'Why.'\nA = 2\n{F.replace('return x', 'return 0')}{G}")
    assert (found.outline, found.docstrings) == (True, True)
    assert (found.functions, found.added, found.tests_gone) == ({"f", "g"}, {"g"}, {"test_a"})
