"""Models at an HTTP address, on a server of the test's own."""

import hashlib
import io
import json
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests import graphs


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = self.server.files.get(self.path.partition("?")[0])
        self.send_response(self.server.status or (404 if content is None else 200))
        self.send_header("Content-Length", str(len(content or b"")))
        if content and self.server.has_etags:
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.end_headers()
        return content or b""

    def do_GET(self):
        self.server.downloads.append(self.path)
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    status = None
    has_etags = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {}
        self.downloads = []

    def put(self, path, content):
        """Returns its address."""
        self.files[path] = content if isinstance(content, bytes) else content.SerializeToString()
        return f"http://127.0.0.1:{self.server_port}{path}"


@pytest.fixture
def server(project, script):
    project.setenv(NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def gate(project, address, *arguments):
    return project.pytest(f"--ort-model={address}", "--ort-threads=1", *arguments)


@pytest.mark.parametrize("has_etags", [True, False])
def test_the_baseline_pins_the_digest_and_another_file_there_is_compared(project, server, has_etags):
    server.has_etags = has_etags
    address = server.put("/models/m.onnx", graphs.costing(1.0))
    ran = gate(project, address)
    assert ran.case["id"] == f"{address}[cpu-t1]", ran.text
    model = project.record(f"http/127.0.0.1%3A{server.server_port}/models/m.onnx")["recipe"]["model"]
    assert (model["digest"], model["url"]) == (hashlib.sha256(server.files["/models/m.onnx"]).hexdigest(), address)

    assert gate(project, address, "--ort-changed").case["verdict"] == "unchanged"
    assert len(server.downloads) == (1 if has_etags else 2)
    server.put("/models/m.onnx", graphs.costing(2.0))
    assert gate(project, address, "--ort-changed").outcome_and_ratio == (1, "regressed", "replay", 2.0)
    assert project.ortperf("baselines", "accept", project.outside / "report.json").code == 0
    assert gate(project, address, "--ort-offline").outcome == (0, "ok", "stored")
    assert "Would remove 0" in project.ortperf("baselines", "prune", "--dry-run").text


def test_a_file_that_was_replaced_at_its_address_fails_until_it_is_accepted(project, server):
    address = server.put("/m.onnx", graphs.costing(1.0))
    gate(project, address)
    project.commit()
    project.clone()
    server.put("/m.onnx", graphs.costing(2.0))
    ran = gate(project, address, "--ort-base=main")
    assert ran.outcome == (1, "incomparable", "none") and "is no longer at" in ran.case["message"]
    assert gate(project, address, "--ort-base=main", "--ort-update").case["accepted"]
    assert gate(project, address, "--ort-base=main").code == 0


@pytest.mark.parametrize("has_a_baseline", [True, False])
def test_a_new_address_in_the_settings_is_compared_with_the_old_one(project, server, has_a_baseline):
    project.settings(f'threads = 1\nmodels = ["{server.put("/v1/m.onnx", graphs.costing(1.0))}"]')
    if has_a_baseline:
        project.pytest()
    project.commit()
    project.clone()
    project.settings(f'threads = 1\nmodels = ["{server.put("/v2/m.onnx", graphs.costing(2.0))}"]')
    assert project.pytest("--ort-base=main", "--ort-changed").outcome_and_ratio == (1, "regressed", "replay", 2.0)


def test_no_secret_of_the_address_is_written_or_shown(project, server):
    address = server.put("/m.onnx", graphs.costing(1.0)).replace("//", "//user:hunter2@") + "?key=hunter2%2F"
    gate(project, address)
    server.put("/m.onnx", graphs.costing(2.0))
    ran = gate(project, address)
    assert ran.case["verdict"] == "regressed" and server.downloads[0] == "/m.onnx?key=hunter2%2F"
    server.status = 500
    texts = [ran.text, json.dumps(ran.report), gate(project, address).text, repr(project.snapshot())]
    assert not any("hunter2" in text for text in texts)


def packed(kind, members):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(fileobj=file, mode="w:gz") as archive:
            for name, content in members.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return file.getvalue()


@pytest.mark.parametrize("kind", ["zip", "tar.gz"])
def test_a_model_is_taken_from_an_archive(project, server, kind):
    model = graphs.costing(1.0).SerializeToString()
    one = server.put(f"/one.{kind}", packed(kind, {"onnx/model.onnx": model, "onnx/vocab.txt": b"a"}))
    two = server.put(f"/two.{kind}", packed(kind, {"./a.onnx": model, "./b.onnx": model}))
    assert gate(project, one).case["verdict"] == gate(project, f"{two}#b.onnx").case["verdict"] == "new"
    gate(project, two).refused("must name one model after a #", "a.onnx, b.onnx")


def test_external_data_is_fetched_from_beside_the_model(project, server):
    graphs.save_external(graphs.with_cost(1.0, graphs.layers(1)), project.outside / "m.onnx")
    for path in project.outside.iterdir():
        if path.is_file():
            server.put(f"/big/{path.name}", path.read_bytes())
    assert gate(project, f"http://127.0.0.1:{server.server_port}/big/m.onnx").case["verdict"] == "new"
    assert len(server.downloads) == 2


def test_what_is_no_model_or_does_not_answer_is_refused(project, server):
    page = server.put("/page.onnx", b"<html>Sign in</html>")
    gate(project, page).refused(f"The model {page} is truncated, or is not ONNX")
    gate(project, page.replace("page", "missing")).refused("the server has no such file")
    gate(project, page.replace("page.onnx", "../m.onnx")).refused("doesn't name a file")
    address = server.put("/m.onnx", graphs.costing(1.0))
    gate(project, address, "--ort-offline").refused("isn't in the cache")
    gate(project, address)
    server.status = 503
    gate(project, address).refused("Can't download", "503")


def test_new_weights_beside_the_same_graph_are_seen(project, server):
    for seed_of_weights in (1.0, 2.0):
        path = project.outside / str(seed_of_weights) / "m.onnx"
        path.parent.mkdir()
        graphs.save_external(graphs.costing(1.0, scale=seed_of_weights), path)
        for file in path.parent.iterdir():
            server.put(f"/{file.name}", file.read_bytes())
        ran = gate(project, server.put("/m.onnx", path.read_bytes()))
    assert ran.case["method"] == "replay", ran.text


def test_another_query_does_not_hide_another_file(project, server):
    address = server.put("/m.onnx", graphs.costing(1.0))
    project.settings(f'threads = 1\nmodels = ["{address}?sig=1"]')
    project.pytest()
    project.commit()
    project.settings(f'threads = 1\nmodels = ["{address}?sig=2"]')
    server.put("/m.onnx", graphs.costing(5.0))
    assert project.pytest("--ort-base=HEAD").outcome_and_ratio == (1, "regressed", "replay", 5.0)


def test_a_password_with_a_slash_is_refused_and_not_shown(project):
    ran = gate(project, "http://me:pa/SECRET@127.0.0.1/m.onnx")
    assert ran.refused("doesn't name a file") and "SECRET" not in ran.text
