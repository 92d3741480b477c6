"""The old version builds its own binaries."""

import shutil
import subprocess
import sys

import pytest

from tests import code_projects as code
from tests.code_projects import INCOMPARABLE, REGRESSED, REPLAYED, SAME_SPEED, SLOW, TENFOLD, against_head, notes_of

pytestmark = pytest.mark.extended

LIBRARY = "int cost(void) {{ return {}; }}\n"
EXTENSION = (
    "#include <Python.h>\n"
    + LIBRARY
    + """
static PyObject *call(PyObject *self, PyObject *none) {{ return PyLong_FromLong(cost()); }}
static PyMethodDef methods[] = {{{{"cost", call, METH_NOARGS, 0}}, {{0}}}};
static struct PyModuleDef module = {{PyModuleDef_HEAD_INIT, "fast", 0, -1, methods}};
PyMODINIT_FUNC PyInit_fast(void) {{ return PyModule_Create(&module); }}
"""
)
SETUP = """
from setuptools import Extension, setup
setup(name="app", version="1", packages=["app"], ext_modules=[Extension("app.fast", ["fast.c"])])
"""
FROM_A_LIBRARY = code.sleeping("cost()", "import ctypes\ncost = ctypes.CDLL('./fast.so').cost")
FROM_AN_EXTENSION = code.sleeping("cost()", "from app.fast import cost")
COMPILE = "cc -shared -fPIC -o fast.so fast.c"
IGNORED = "__pycache__/\n*.so\nbuild/\ntarget/\n*.egg-info/\n"


def with_a_library(project, ms, settings=""):
    code.start(project, code=FROM_A_LIBRARY, settings=settings)
    project.write(".gitignore", IGNORED)
    project.write("fast.c", LIBRARY.format(ms))
    subprocess.run(COMPILE, shell=True, cwd=project.root, check=True, timeout=60)
    return project


def test_the_setting_builds_a_library_once(project):
    count = project.outside / "builds"
    code.record(with_a_library(project, 1, setting := f'build = "echo >> {count}; {COMPILE}"'), separately=True)
    project.write("README.md", "Only words.")
    assert project.pytest("--ort-changed", separately=True).outcome == (0, "unchanged", "none")
    (project.root / "README.md").unlink()  # or the proof would make a build of its own, in case the build reads it
    library = (with_a_library(project, SLOW, setting).root / "fast.so").read_bytes()
    for ran in (project.pytest("--ort-changed", separately=True), project.pytest(separately=True)):
        assert (ran.outcome_and_ratio, ran.case["changes"]) == (TENFOLD, ["code in fast.c"]), ran.text
    assert count.read_text() == "\n" and (project.root / "fast.so").read_bytes() == library


def test_a_library_that_was_not_rebuilt_hides_no_slowdown(project):
    code.record(with_a_library(project, 1, f'build = "{COMPILE}"'), separately=True)
    library = (project.root / "fast.so").read_bytes()
    project.write("fast.c", LIBRARY.format(SLOW))
    ran = project.pytest(separately=True)
    assert ran.outcome_and_ratio == TENFOLD and "fast.so is older than fast.c" in notes_of(ran), ran.text
    assert (project.root / "fast.so").read_bytes() == library


@pytest.mark.parametrize("name", ["table.txt", "docs/table.md", "baselines/table.csv"])
def test_a_harmless_hunk_is_not_blamed_for_what_the_build_read(project, name):
    source = code.sleeping("COST", "COST = float(open('cost.txt').read())")
    code.start(project, code=source, settings=f'build = "cp {name} cost.txt"').write(".gitignore", f"{IGNORED}cost.txt")
    for path in (name, "cost.txt"):
        project.write(path, "1")
    code.record(project)
    for path in (name, "cost.txt"):
        project.write(path, str(SLOW))
    project.write("app.py", (project.root / "app.py").read_text() + "\nUNUSED = 1\n")
    ran = project.pytest()
    assert ran.outcome_and_ratio == TENFOLD, ran.text
    proof = ran.case["explanation"]["proof"] or {"places": []}
    assert "app.py" not in [place["file"] for place in proof["places"]], ran.text


def test_the_setting_also_builds_data(project):
    building = "open('cost.txt', 'w').write('{}')"
    source = code.sleeping("COST", "COST = float(open('cost.txt').read())")
    code.start(project, code=source, settings='build = "python tools/make.py"').write(
        ".gitignore", f"{IGNORED}cost.txt"
    )
    for cost in (1, SLOW):
        project.write("tools/make.py", building.format(cost))
        project.write("cost.txt", str(cost))
        if cost == 1:
            code.record(project)
    ran = project.pytest("--ort-changed")
    assert (ran.outcome_and_ratio, ran.case["changes"]) == (TENFOLD, ["files that `build` may read"]), ran.text


@pytest.mark.parametrize(
    ("setting", "cause", "remedy"),
    [
        ("", "needs its own build of fast.so", "Set `build` in [tool.ortperf]"),
        ('build = "true"', "neither `true` nor", "Set `build` in [tool.ortperf]"),
        ('build = "exit 3"', "status 3", "must work in a fresh clone"),
    ],
)
def test_a_library_that_cannot_be_rebuilt_is_incomparable(project, setting, cause, remedy):
    with_a_library(project, 1, setting).commit()
    ran = against_head(with_a_library(project, SLOW, setting), separately=True)
    assert ran.outcome == INCOMPARABLE
    assert cause in ran.case["message"] and remedy in ran.case["message"]


def test_a_library_whose_sources_are_the_same_is_copied(project):
    with_a_library(project, 1).commit()
    project.write("app.py", (project.root / "app.py").read_text() + "  # edited")
    ran = against_head(project, separately=True)
    assert ran.outcome_and_ratio == SAME_SPEED and "shared today's fast.so" in notes_of(ran)


@pytest.mark.parametrize("how", ["in place", "editable", "installed"])
def test_an_extension_is_built_by_setuptools(project, install, how):
    def build(ms):
        project.write("fast.c", EXTENSION.format(ms))
        shutil.rmtree(project.root / "build", ignore_errors=True)
        if how == "in place":
            command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
            subprocess.run(command, cwd=project.root, check=True, timeout=120)
        else:
            install("--reinstall", "--no-cache", *["-e"] * (how == "editable"), project.root)

    folder = "src/" * (how == "installed")
    code.start(project, f"{folder}app/__init__.py", code=FROM_AN_EXTENSION).write(".gitignore", IGNORED)
    project.write("setup.py", SETUP.replace("packages=", f"package_dir={{'': '{folder[:-1] or '.'}'}}, packages="))
    build(1)
    code.record(project, separately=True)
    build(SLOW)
    before = project.snapshot()
    ran = project.pytest("--ort-changed", separately=True)
    assert (ran.outcome_and_ratio, ran.case["changes"]) == (TENFOLD, ["code in fast.c"]), ran.text
    assert project.snapshot() == before


CARGO = '[package]\nname = "app"\nversion = "1.0.0"\nedition = "2021"\n[lib]\ncrate-type = ["cdylib"]\n'
MATURIN = """
[project]
name = "app"
version = "1"
[build-system]
requires = ["maturin"]
build-backend = "maturin"
[tool.maturin]
bindings = "pyo3-ffi"
"""
# Python's own interface, written out, so that no crate has to be fetched. A debug build sleeps ten times as long.
RUST = """
use std::ffi::c_void;
type Pointer = *const c_void;
extern "C" {
    fn PyLong_FromLong(value: i64) -> Pointer;
    fn PyModule_Create2(definition: Pointer, version: i32) -> Pointer;
}
extern "C" fn work(_: Pointer, _: Pointer) -> Pointer {
    std::thread::sleep(std::time::Duration::from_millis(COST * if cfg!(debug_assertions) { 10 } else { 1 }));
    unsafe { PyLong_FromLong(42) }
}
#[no_mangle]
pub unsafe extern "C" fn PyInit_app() -> Pointer {
    let methods = Box::leak(Box::new([c"work".as_ptr() as usize, work as *const () as usize, 4, 0, 0, 0, 0, 0]));
    let name = c"app".as_ptr() as usize;
    let module = Box::leak(Box::new([1, 0, 0, 0, 0, name, 0, usize::MAX, methods.as_ptr() as usize, 0, 0, 0, 0]));
    PyModule_Create2(module.as_ptr() as Pointer, 3)
}
"""


def test_rust_is_built_by_maturin_with_the_same_flags_on_both_sides(project, install):
    def build(source, *flags):
        project.write("src/lib.rs", source)
        install("--reinstall", "--no-cache", *flags, project.root)

    code.start_on_the_real_clock(project, "unused.py", settings=MATURIN).write(".gitignore", IGNORED)
    project.write("Cargo.toml", CARGO + '[dependencies]\npyo3-ffi = { path = "ffi" }\n')
    project.write("ffi/Cargo.toml", '[package]\nname = "pyo3-ffi"\nversion = "0.25.0"\nedition = "2021"\n')
    project.write("ffi/src/lib.rs", "")
    build(RUST.replace("COST", "1"))
    code.record(project, separately=True)
    build(RUST.replace("COST", "1") + "// edited", "-C", "build-args=--profile=dev")
    ran = project.pytest(separately=True)
    assert ran.outcome == REPLAYED and ran.case["latency_ms"]["median"] > SLOW, ran.text
    build(RUST.replace("COST", str(SLOW)))
    ran = project.pytest(separately=True)
    assert (ran.outcome, ran.case["changes"]) == (REGRESSED, ["code in src/lib.rs"]), ran.text


def test_a_harmless_edit_is_not_proved_the_cause_of_a_slower_build(project):
    code.record(with_a_library(project, 1, f'build = "{COMPILE}"'))
    project.write("fast.c", LIBRARY.format(10))
    subprocess.run(COMPILE, shell=True, cwd=project.root, check=True, timeout=60)
    project.write("app.py", FROM_A_LIBRARY + "\nVERSION = 2\n")
    ran = against_head(project)
    proof = ran.case["explanation"]["proof"]
    assert ran.outcome == REGRESSED and [place["file"] for place in proof["places"]] == ["fast.c"], ran.text
