"""Which packages and which Python the old version asks for. test_packages.py installs and runs them."""

import json

import pytest
from packaging.requirements import Requirement

from pytest_ortperf.domain.errors import PackageNotAllowed, PackageNotFound
from pytest_ortperf.system.start import Start
from pytest_ortperf.versions import packages
from pytest_ortperf.versions.diff import Diff
from pytest_ortperf.versions.pins import Installed, Pins, declares
from pytest_ortperf.versions.work_tree import WorkTree
from tests.versions.trees import write

INSTALLED = Installed("my-lib", "2.0")
REQUIREMENTS = "requirements.txt"


def table(names, rows):
    return pytest.mark.parametrize(names, rows.values(), ids=rows.keys())


@pytest.fixture
def pins_of(tmp_path):
    """The pins of the files `old`, where today has the files `new`. In place of an index, a range names itself."""

    def newest(requirement):
        parsed = Requirement(requirement)
        return " ".join(["newest", *sorted(map(str, parsed.specifier))])

    def pins(old, new):
        write(tmp_path / "old", old)
        write(tmp_path / "new", new)
        (tmp_path / "new").mkdir(exist_ok=True)
        work_tree = WorkTree(tmp_path / "new", tmp_path / "new/baselines", tmp_path / "scratch", True, Start())
        files = dict.fromkeys(new) | {name: tmp_path / "old" / name for name in old}
        return Pins(Diff(work_tree, files), newest)

    return pins


def lock(*versions, name="my-lib", more=""):
    return "".join(f'[[package]]\nname = "{name}"\nversion = "{version}"\n{more}\n' for version in versions)


# In each text, `@@` stands for the version.
SPELLINGS = {
    "requirements": (REQUIREMENTS, "other==3.0\nmy-lib==@@\n"),
    "any file of text": ("deps/base.in", "my-lib==@@"),
    "another spelling of the name": (REQUIREMENTS, "My_Lib == @@"),
    "extras": (REQUIREMENTS, "my-lib[fast,gpu]==@@"),
    "hashes": (REQUIREMENTS, "my-lib==@@ \\\n    --hash=sha256:abc"),
    "a marker that holds": (REQUIREMENTS, 'my-lib==@@ ; python_version >= "3"'),
    "CRLF": (REQUIREMENTS, "my-lib==@@\r\nother==3.0\r\n"),
    "pyproject.toml": ("pyproject.toml", '[project]\ndependencies = ["my-lib==@@"]'),
    "Poetry": ("pyproject.toml", '[tool.poetry.dependencies]\nmy-lib = "@@"'),
    "a table of Poetry's": ("pyproject.toml", 'my-lib = { extras = ["a"], version = "@@" }'),
    "setup.py": ("setup.py", "setup(install_requires=['my-lib==@@'])"),
    "setup.cfg": ("setup.cfg", "[options]\ninstall_requires =\n    my-lib==@@"),
    "uv.lock": ("uv.lock", lock("@@")),
    "poetry.lock": ("poetry.lock", lock("@@", name="My.Lib")),
    "pylock.toml": ("pylock.toml", lock("@@").replace("package", "packages")),
    "Pipfile.lock": ("Pipfile.lock", json.dumps({"_meta": {"a": 1}, "default": {"my-lib": {"version": "==@@"}}})),
    "a Dockerfile": ("Dockerfile", "RUN pip install my-lib==@@ other"),
    "a workflow": (".github/workflows/ci.yml", "- run: pip install 'my-lib==@@'"),
    "a script in Python": ("tools/prepare.py", "os.system('pip install my-lib==@@')"),
    "a wheel's name": ("install.sh", "pip install wheels/my_lib-@@-py3-none-any.whl"),
    "a variable that is used": ("Dockerfile", "ARG V=@@\nRUN pip install my-lib==${V}"),
    "a variable named for it": ("versions.env", "MY_LIB_VERSION=@@"),
}


@table(("name", "text"), SPELLINGS)
def test_a_pin_is_read_however_it_is_spelled(pins_of, name, text):
    pins = pins_of({name: text.replace("@@", "1.0")}, {name: text.replace("@@", "2.0")})
    assert pins.old_release(INSTALLED, None) == "1.0"


@table(
    ("name", "text"),
    {
        "a comment": (REQUIREMENTS, "# my-lib==@@"),
        "a longer name": (REQUIREMENTS, "my-lib-extra==@@\nnot-my-lib==@@"),
        "another platform": (REQUIREMENTS, 'my-lib==@@ ; sys_platform == "none"'),
        "a README": ("README.md", "pip install my-lib==@@"),
        "the documents' requirements": ("docs/requirements.txt", "my-lib==@@"),
        "a crate of that name": ("Cargo.lock", lock("@@")),
        "a comparison in Python": ("app.py", "assert my_lib==@@"),
        "a local package in a lock file": ("uv.lock", lock("@@", more='source = { editable = "." }')),
        "an unrelated variable": ("Dockerfile", "ARG RELEASE=@@"),
    },
)
def test_what_only_looks_like_a_pin_is_none(pins_of, name, text):
    pins = pins_of({name: text.replace("@@", "1.0")}, {name: text.replace("@@", "2.0")})
    assert pins.old_release(INSTALLED, None) is None


@table(
    ("name", "old", "new", "expected"),
    {
        "a downgrade": (REQUIREMENTS, "my-lib==3.0", "my-lib==2.0", "3.0"),
        "a pin is loosened": (REQUIREMENTS, "my-lib==1.0", "my-lib", "1.0"),
        "a pin is dropped": (REQUIREMENTS, "my-lib==1.0", "", "1.0"),
        "a cap is lifted": (REQUIREMENTS, "my-lib>=1,<2", "my-lib>=1", "newest <2 >=1"),
        "a compatible release": (REQUIREMENTS, "my-lib~=1.4", "my-lib~=2.0", "newest ~=1.4"),
        "a floor is raised": (REQUIREMENTS, "my-lib>=1", "my-lib>=2", None),
        "a pin is new": (REQUIREMENTS, "my-lib", "my-lib==2.0", None),
        "another package's pin": (REQUIREMENTS, "my-lib==1.0\na==1", "my-lib==1.0\na==2", None),
        "today's pin isn't what is installed": (REQUIREMENTS, "my-lib==1.0", "my-lib==1.5", None),
        "UTF-16, from PowerShell": (REQUIREMENTS, "my-lib==1.0".encode("utf-16"), "my-lib==2.0", "1.0"),
        "a caret": ("pyproject.toml", 'my-lib = "^1.2"', 'my-lib = "^2.0"', "newest <2 >=1.2"),
        "a caret below 1": ("pyproject.toml", 'my-lib = "^0.3.1"', 'my-lib = "^2.0"', "newest <0.4 >=0.3.1"),
        "a tilde": ("pyproject.toml", 'my-lib = "~1.2.3"', 'my-lib = "~2.0"', "newest ==1.2.* >=1.2.3"),
        "conda": ("environment.yml", "- my-lib=1.2", "- my-lib=2.0", "newest ==1.2.*"),
        "a lock file had it among others": ("uv.lock", lock("1.0", "2.0"), lock("1.1", "2.0"), None),
        "a lock file had several others": ("uv.lock", lock("1.9", "1.10"), lock("2.0"), "1.10"),
    },
)
def test_the_old_release_is_one_that_the_old_text_asked_for_and_todays_does_not(pins_of, name, old, new, expected):
    assert pins_of({name: old}, {name: new}).old_release(INSTALLED, None) == expected


@table(
    ("old", "new"),
    {
        "the pin moved to another file": ({REQUIREMENTS: "my-lib==1.0"}, {"requirements/base.txt": "my-lib==1.0"}),
        "a stale file was removed": ({"old.txt": "my-lib==1.0", "uv.lock": lock("2.0")}, {"uv.lock": lock("2.0")}),
    },
)
def test_tidying_the_files_changes_no_package(pins_of, old, new):
    assert pins_of(old, new).old_release(INSTALLED, None) is None


@pytest.mark.parametrize(("recorded", "expected"), [("1.0", "1.0"), ("2.0", None)])
@pytest.mark.parametrize(("name", "text"), [("docs/requirements.txt", "my-lib=={}"), ("Dockerfile", "ARG RELEASE={}")])
def test_a_doubtful_pin_counts_if_the_baseline_had_it(pins_of, name, text, recorded, expected):
    assert pins_of({name: text.format("1.0")}, {name: text.format("2.0")}).old_release(INSTALLED, recorded) == expected


def test_a_damaged_lock_file_is_not_taken_for_unchanged(pins_of):
    with pytest.raises(PackageNotFound, match=r"uv\.lock is damaged"):
        pins_of({"uv.lock": lock("1.0") + "<<<<<<<"}, {"uv.lock": lock("2.0")}).old_release(INSTALLED, None)


URL = "git+https://example.invalid/my-lib.git"
OLD_COMMIT, NEW_COMMIT = "a1" * 20, "b2" * 20
FROM_GIT = Installed("my-lib", "2.0", URL, NEW_COMMIT, "v2")
SOURCE = 'my-lib = {{ git = "https://example.invalid/my-lib.git", {} }}'


@table(
    ("installed", "old", "new", "expected"),
    {
        "another commit": (
            FROM_GIT,
            f"my-lib @ {URL}@{OLD_COMMIT}",
            f"my-lib @ {URL}@{NEW_COMMIT}",
            f"@ {URL}@{OLD_COMMIT}",
        ),
        "another tag": (FROM_GIT, f"{URL}@v1#egg=my-lib", f"{URL}@v2#egg=my-lib", f"@ {URL}@v1"),
        "a source's commit": (
            FROM_GIT,
            SOURCE.format(f'rev = "{OLD_COMMIT}"'),
            SOURCE.format(f'rev = "{NEW_COMMIT}"'),
            f"@ {URL}@{OLD_COMMIT}",
        ),
        "a source's tag, in a subfolder": (
            FROM_GIT._replace(subdirectory="py"),
            SOURCE.format('tag = "v1"'),
            SOURCE.format('tag = "v2"'),
            f"@ {URL}@v1#subdirectory=py",
        ),
        "the same commit": (FROM_GIT, f"my-lib @ {URL}@{NEW_COMMIT}", f"my-lib @ {URL}@{NEW_COMMIT}\nother", None),
        "from a release to git": (FROM_GIT, "my-lib==1.0", f"my-lib @ {URL}@{NEW_COMMIT}", "1.0"),
        "from git to a release": (INSTALLED, f"my-lib @ {URL}@v1", "my-lib==2.0", f"@ {URL}@v1"),
        "from a local folder": (INSTALLED, "my-lib @ file:///src/my-lib", "my-lib==2.0", None),
        "two releases": (INSTALLED, "my-lib==1.0", "my-lib==2.0", None),
    },
)
def test_a_package_may_have_come_from_elsewhere(pins_of, installed, old, new, expected):
    assert pins_of({"deps": old}, {"deps": new}).old_address(installed) == expected


@pytest.mark.parametrize(("todays", "is_used"), [("2.0", True), ("3.0", False)])
def test_a_wheel_in_git_is_used_if_its_successor_is_installed(pins_of, tmp_path, todays, is_used):
    wheel = "wheels/my_lib-{}-py3-none-any.whl"
    pins = pins_of({wheel.format("1.0"): b"\0"}, {wheel.format(todays): b"\0"})
    assert pins.old_address(INSTALLED) == (f"@ {tmp_path / 'old' / wheel.format('1.0')}" if is_used else None)


@table(
    ("name", "text", "is_required"),
    {
        "requirements": (REQUIREMENTS, "-r base.txt\nMy_Lib>=1 --hash=sha256:abc", True),
        "dependencies": ("pyproject.toml", '[project]\ndependencies = ["my-lib"]', True),
        "an extra": ("pyproject.toml", '[project.optional-dependencies]\nfast = ["my-lib"]', True),
        "a group": ("pyproject.toml", '[dependency-groups]\ntest = [{include-group = "a"}, "my-lib"]', True),
        "setup.py": ("setup.py", "setup(name='app', install_requires=['my-lib'])", True),
        "setup.cfg": ("setup.cfg", "[options]\ninstall_requires =\n    my-lib\n", True),
        "a lock file": ("uv.lock", lock("1.0"), True),
        "another platform": (REQUIREMENTS, 'my-lib ; sys_platform == "none"', False),
        "an address": (REQUIREMENTS, f"my-lib @ {URL}", False),
        "a keyword": ("pyproject.toml", '[project]\nkeywords = ["my-lib"]', False),
        "a list of words": ("words.txt", "my-lib", False),
        "another language's lock file": ("yarn.lock", "my-lib", False),
        "a crate": ("Cargo.lock", lock("1.0"), False),
    },
)
def test_only_a_file_of_requirements_can_ask_for_a_package_that_is_not_installed(pins_of, name, text, is_required):
    assert declares(name, lambda: text, "my-lib") == is_required
    assert list(pins_of({name: text}, {}).no_longer_required()) == (["my-lib"] if is_required else [])


@table(
    ("old", "new", "is_new", "is_gone"),
    {
        "added": ({REQUIREMENTS: ""}, {REQUIREMENTS: "my-lib"}, True, False),
        "removed": ({REQUIREMENTS: "my-lib"}, {REQUIREMENTS: ""}, False, True),
        "upgraded": ({REQUIREMENTS: "my-lib==1"}, {REQUIREMENTS: "my-lib==2"}, False, False),
        "moved": ({REQUIREMENTS: "my-lib"}, {"setup.py": "setup(install_requires=['my-lib'])"}, False, False),
        "named by code": ({}, {"app.py": "NAME = 'my-lib'"}, False, False),
        "named by a baseline": ({}, {"baselines/a.json": '{"format": 3, "cases": {"my-lib": "2"}}'}, False, False),
        "removed from the documents": ({"docs/requirements.txt": "my-lib"}, {}, False, False),
    },
)
def test_a_requirement_comes_or_goes(pins_of, old, new, is_new, is_gone):
    pins = pins_of(old, new)
    assert (pins.is_newly_required("my-lib"), "my-lib" in pins.no_longer_required()) == (is_new, is_gone)


WORKFLOW = ".github/workflows/ci.yml"


@table(
    ("name", "text", "recorded", "expected"),
    {
        ".python-version": (".python-version", "@@\n", set(), "3.11"),
        "a patch release": (".python-version", "@@.4\n", set(), "3.11"),
        ".tool-versions": (".tool-versions", "nodejs 20.1.0\npython @@.1", set(), "3.11"),
        "a Dockerfile": ("Dockerfile", "FROM python:@@-slim", set(), "3.11"),
        "a workflow": (WORKFLOW, "python-version: '@@'", set(), "3.11"),
        "conda": ("environment.yml", "dependencies:\n- python=@@", set(), "3.11"),
        "a workflow that tests and lints": (WORKFLOW, "python-version: '@@'\nrun: lint && pytest", set(), "3.11"),
        "a workflow for the documents": (".github/workflows/docs.yml", "python-version: '@@'", set(), None),
        "another service's settings": ("app.yaml", "python: '@@'", set(), None),
        "the same, and the baseline had it": ("app.yaml", "python: '@@'", {"3.11"}, "3.11"),
        "the baseline has today's too": (".python-version", "@@\n", {"3.11", "3.12"}, None),
        "the oldest that is supported": ("pyproject.toml", "python = '@@'", set(), None),
        "another tool's version": (WORKFLOW, "cmake-version: '@@'", set(), None),
    },
)
def test_the_old_python_is_the_one_that_set_the_tests_up(pins_of, name, text, recorded, expected):
    pins = pins_of({name: text.replace("@@", "3.11")}, {name: text.replace("@@", "3.12")})
    assert pins.python_instead_of("3.12", recorded) == expected


@table(
    ("old", "new"),
    {
        "only the patch release differs": ("3.12.1", "3.12.2"),
        "today's isn't the one that runs": ("3.11", "3.13"),
        "one more is named": ("3.11", "3.11\n3.12"),
        "one fewer is named": ("3.11\n3.12", "3.12"),
    },
)
def test_python_has_not_changed(pins_of, old, new):
    assert pins_of({".python-version": old}, {".python-version": new}).python_instead_of("3.12", set()) is None


def test_a_baseline_may_install_only_the_projects_own_packages():
    asked = {"pytest": "1.0", "required": "1.0", "stranger": "1.0"}
    wanted, left_out = packages.allowed_by_a_baseline(asked, direct=[], is_named=lambda name: name == "required")
    assert (wanted, left_out) == ({"pytest": "1.0", "required": "1.0"}, ("stranger",))
    with pytest.raises(PackageNotAllowed, match="imports stranger"):
        packages.allowed_by_a_baseline(asked, direct=["stranger"], is_named=lambda name: False)


@pytest.mark.parametrize(
    ("name", "version"),
    [("--index-url", "1"), ("../a", "1"), ("pytest", f"@ {URL}"), ("pytest", "1\n"), ("pytest", "")],
)
def test_a_baseline_may_name_nothing_but_a_package_and_a_version(name, version):
    with pytest.raises(PackageNotAllowed, match="no package and version"):
        packages.allowed_by_a_baseline({name: version}, direct=[], is_named=lambda name: True)
