"""No result overwrites an input, and no secret or control character gets out."""

import json
import subprocess

import numpy as np
import onnx
import pytest

from pytest_ortperf.domain.text import inert, shell_command, without_secrets
from pytest_ortperf.targets.model.files import ModelReader


def test_a_report_does_not_overwrite_inputs_or_another_report(project, script):
    project.model()
    project.write("feeds/feed.json", json.dumps({"x": [[1, 2, 3, 4]]}))
    project.tests('@pytest.mark.ort_gate(inputs="feeds/feed.json")\ndef test_it(ortperf): ortperf()')
    before = project.snapshot()
    for flags, said in (
        (["--ort-inputs=feeds/feed.json", "--ort-json=feeds/../feeds/feed.json"], "which this run reads"),
        (["--ort-inputs=feeds", "--ort-json=feeds/report.json"], "among the inputs"),
        (["--ort-csv=feeds/feed.json"], "which this run reads"),
        (["--ort-json=out", "--ort-html=./out"], "would both write"),
    ):
        assert project.gate(*flags, report=False).refused(said)
    assert project.snapshot() == before and not script.loads


def test_the_commands_overwrite_no_input(repo):
    np.savez(repo.root / "inputs.npz", x=np.ones((1, 4), np.float32))
    repo.write("r.json", json.dumps(repo.gate().report))
    before = repo.snapshot()
    assert repo.ortperf("tune", "model.onnx", "--inputs=inputs.npz", "--result=.").refused("which this run reads")
    assert repo.ortperf("tune", "model.onnx", "--result=.").refused("not from an earlier search")
    assert repo.ortperf("report", "r.json", "--html=out", "--csv=out").refused("would both write")
    assert repo.ortperf("history", "r.json", "--json=r.json").refused("which this run reads")
    assert repo.snapshot() == before


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("--store=sftp://me:p@ss/w0rd@host/models", "--store=sftp://***@host/models"),
        ("https://t0ken@host:8443/x?sig=abc&b=1", "https://***@host:8443/x?***"),
        ("https://host/m.tgz?t0ken#onnx/m.onnx", "https://host/m.tgz?***#onnx/m.onnx"),
        ("hf://org/repo/model.onnx@main", None),
        ("git+ssh://git@host/repo@v1", None),
        ("http://host:8080/x@v1", None),
    ],
)
def test_secrets_in_urls_are_hidden(text, shown):
    assert without_secrets(text) == (shown or text)


def test_a_stores_password_is_in_no_report(repo):
    repo.model(2.0)
    repo.setenv(CI="true")
    ran = repo.gate("--ort-store=memory://me:hunter2@host/models")
    assert ran.code == 1 and "memory://***@host" in ran.text and "hunter2" not in ran.text + json.dumps(ran.report)


def test_a_name_or_a_value_cannot_start_a_command(project, script):
    name = "a\x1b[31m\n::error::x ##vso[task.complete].onnx"
    project.model(name=name)
    project.tests("def test_it(ortperf): ortperf()")
    project.setenv(CI="true")
    flags = ["--ort-threads=1", "--ort-env=A=\x1b[2J\n::stop-commands::x", f"--ort-csv={project.outside}/r.csv"]
    ran, missing = project.pytest("-v", "-rA", "--ort-model=.", *flags), project.pytest(f"--ort-model=no{name}")
    assert (ran.code, missing.code) == (1, 4)
    for text in (ran.text, missing.text, (project.outside / "r.csv").read_text()):
        assert "\x1b" not in text and "\n::" not in text and "##vso[" not in text
    assert [name in case_id for case_id in ran.cases] == [True, True]


def test_a_printed_command_gives_the_shell_the_same_words():
    words = ["a\nb\x1b'\\ $HOME", "plain words"]
    command = shell_command(["printf", "%s|", *words])
    assert inert(command) == command
    assert subprocess.check_output(["bash", "-c", command], timeout=30).decode() == "|".join(words) + "|"


@pytest.mark.parametrize(("kept", "said"), [(2.0, "kept our baseline"), (3.0, "kept their baseline")])
def test_merging_says_whose_record_was_dropped(repo, kept, said):
    for branch, cost in (("theirs", 3.0), ("ours", 2.0)):
        repo.git("switch", "-c", branch, "main")
        repo.model(cost)
        repo.gate("--ort-update")
        repo.commit()
    repo.git("merge", "theirs", check=False)
    repo.model(kept)
    assert (
        f"model.onnx[cpu-t1]: {said}, which matches the work tree, and dropped"
        in repo.ortperf("baselines", "merge").text
    )


def test_a_compiled_models_binary_is_part_of_its_digest(project):
    node = onnx.helper.make_node(
        "EPContext", ["x"], ["y"], domain="com.microsoft", embed_mode=0, ep_cache_context="m.bin"
    )
    path = project.write("m.onnx", onnx.helper.make_model(onnx.helper.make_graph([node], "g", [], [])))
    found = []
    for binary in (b"one", b"two"):
        project.write("m.bin", binary)
        found.append(ModelReader().files(path))
    assert found[0].digest != found[1].digest and found[0].paths[1] == project.root / "m.bin"
