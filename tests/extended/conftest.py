import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest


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
