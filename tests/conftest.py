"""Loaded even by `pytest --ort-model X` in a clone, so it imports only what a user has."""

import compileall
import contextlib
import importlib
import os
import pkgutil
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

_CI_VARIABLES = (
    *("CI", "GITHUB_", "GITLAB_", "CI_", "TF_BUILD", "SYSTEM_PULLREQUEST", "JENKINS_", "CHANGE_", "BUILDKITE", "TOX_"),
    *("GIT_DIR", "GIT_WORK_TREE", "PYTEST_XDIST"),
)
_UNUSED_PLUGINS = (
    *("hypothesispytest", "cacheprovider", "anyio", "asyncio", "pytest_cov", "huggingface_hub"),
    *("rerunfailures", "platformdirs"),
)


def pytest_collection_modifyitems(config, items):
    ours = [item for item in items if Path(__file__).parent in item.path.parents]
    if dropped := [item for item in ours if ("extended" in item.keywords) != config.getoption("extended")]:
        config.hook.pytest_deselected(items=dropped)
        items[:] = [item for item in items if item not in dropped]


@pytest.fixture(scope="session")
def _imported():
    """pytester forgets the modules that a run imported, and numpy can't be imported twice."""
    import pytest_ortperf

    # Where Python is told to write no bytecode, every process that a test starts would compile the package again.
    compileall.compile_dir(pytest_ortperf.__path__[0], quiet=1)
    for module in pkgutil.walk_packages(pytest_ortperf.__path__, "pytest_ortperf."):
        if not module.name.endswith(("__main__", ".windows")):
            importlib.import_module(module.name)
    for name in (
        "ml_dtypes",
        "filelock",
        "fsspec",
        "fsspec.implementations.http",
        "numpy.ma",
        "packaging.requirements",
        "packaging.version",
        "platformdirs",
    ):
        importlib.import_module(name)


@pytest.fixture
def project(_imported, request, monkeypatch, tmp_path_factory):
    """An empty project, with a cache of its own, outside CI."""
    from tests.project import Project

    home = Path.home()
    for name in os.environ:
        if name == "CI" or name.startswith(_CI_VARIABLES[1:]):
            monkeypatch.delenv(name)
    # pytester moves HOME, and with it the caches that make installs and downloads quick.
    kept = {
        "UV_CACHE_DIR": ".cache/uv",
        "HF_HOME": ".cache/huggingface",
        "PYENV_ROOT": ".pyenv",
        "RUSTUP_HOME": ".rustup",
    }
    for name, folder in kept.items():
        monkeypatch.setenv(name, os.environ.get(name, str(home / folder)))
    pytester = request.getfixturevalue("pytester")
    outside = tmp_path_factory.mktemp("outside")
    monkeypatch.setenv("ORTPERF_CACHE", str(outside / "cache"))
    # Together these halve the start of each of a test's many processes.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTEST_ADDOPTS", " ".join(f"-p no:{name}" for name in _UNUSED_PLUGINS))
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.invalid")
    return Project(pytester, monkeypatch, outside)


@pytest.fixture(scope="session")
def _launcher(_imported, tmp_path_factory):
    from pytest_ortperf.system.workers import Launcher

    with contextlib.closing(Launcher(tmp_path_factory.mktemp("workers"))) as launcher:
        yield launcher


@pytest.fixture
def script(project, monkeypatch, _launcher):
    """Real workers whose clocks are scripted: a call takes what its model says that it costs."""
    from tests.scripted import Script

    # Nothing is timed, so it needn't wait for the cores that a test on a real clock holds.
    project.setenv(ORTPERF_LOCKS=project.outside / "locks")
    return Script(monkeypatch, _launcher)


@pytest.fixture
def repo(project, script):
    """A project with one model and its baseline, committed."""
    project.model(1.0)
    project.gate()
    project.commit("record")
    return project


@pytest.fixture(scope="session")
def mischief(tmp_path_factory):
    """A real custom-op library that does, while it is registered, what $MISCHIEF says."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    library = tmp_path_factory.mktemp("library") / "mischief.so"
    source = Path(__file__).with_name("data") / "mischief.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True, timeout=120)
    return library


@pytest.fixture
def forge():
    from tests.forge import serving

    with serving() as server:
        yield server


@pytest.fixture
def install(project, monkeypatch):
    """From here on, pytest runs in a new environment inside the project. It sees the packages of ours."""
    folder = project.root / ".venv"
    venv.create(folder, symlinks=True)
    (folder / ".gitignore").write_text("*")
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (packages / "zz.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    command = [sys.executable, "-m", "uv", "pip", "install", "-q", "--python", str(folder)]
    monkeypatch.setattr(sys, "executable", str(folder / "bin" / "python"))

    def run(*what, with_dependencies=False):
        subprocess.run([*command, *["--no-deps"] * (not with_dependencies), *what], check=True, timeout=300)

    return run


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    assert shutil.which("chromium"), "install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page offline. It may raise no error, and ask for nothing but itself."""
    context, problems = browser.new_context(offline=True, color_scheme="dark"), []

    def opened(text):
        (tmp_path / "page.html").write_text(text, encoding="utf-8")
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on(
            "request",
            lambda request: request.url.startswith(("file:", "data:", "blob:")) or problems.append(request.url),
        )
        page.goto((tmp_path / "page.html").as_uri())
        page.wait_for_selector(".main-svg")
        return page

    yield opened
    context.close()
    assert not problems
