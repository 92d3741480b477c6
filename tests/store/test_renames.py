"""An id that changes doesn't escape the gate, and an unrelated one doesn't inherit a baseline."""

import pytest

from tests import graphs

REGRESSED = (1, "regressed", "replay")


@pytest.mark.parametrize("how", ["git mv, then slowed", "with its baseline"])
def test_moving_a_model_does_not_escape_the_gate(repo, how):
    name = "renamed.onnx"
    repo.git("mv", "model.onnx", name)
    if how == "with its baseline":
        repo.git("mv", "baselines/model.onnx.json", f"baselines/{name}.json")
    else:
        repo.commit()
    repo.model(1.5, name, note="x" * 500)
    repo.commit()
    repo.clone()
    flags = [f"--ort-model={name}", "--ort-threads=1"]
    ran = repo.pytest(*flags)
    assert (ran.outcome, ran.report["not_run"]) == (REGRESSED, []) and "is gone; see" not in ran.text
    assert "Removed 0 baselines" in repo.ortperf("baselines", "prune").text
    assert "is gone; see" in repo.pytest(*flags, "--ort-update").text
    assert "- model.onnx[cpu-t1]" in repo.ortperf("baselines", "prune").text
    assert [path.name for path in repo.root.glob("baselines/**/*.json")] == [f"{name}.json"]
    assert list(repo.records(name)) == [f"{name}[cpu-t1]"]


def test_a_model_that_is_moved_and_slowed_at_once_is_followed_if_git_sees_the_move(project, script):
    project.model(1.0, "a/model.onnx", note="the same weights " * 500)
    project.pytest("--ort-model=a", "--ort-threads=1")
    project.commit()
    project.git("mv", "a", "b")
    project.model(1.5, "b/model.onnx", note="the same weights " * 500)
    project.commit()
    assert project.pytest("--ort-model=b", "--ort-threads=1").outcome == REGRESSED


def test_an_unrelated_model_of_the_same_name_is_new(project, script):
    project.write("a/model.onnx", graphs.layers(2))
    project.pytest("--ort-model=a", "--ort-threads=1")
    project.commit()
    before = project.baseline_path("a/model.onnx").read_bytes()
    project.git("rm", "-r", "a")
    project.write("b/model.onnx", graphs.layers(8, seed=1))
    project.commit()
    ran = project.pytest("--ort-model=b", "--ort-threads=1")
    assert ran.outcome == (0, "new", "none") and "a/model.onnx had a baseline and is gone" in ran.text
    assert project.baseline_path("a/model.onnx").read_bytes() == before


def test_a_model_outside_cannot_take_the_baseline_of_one_inside(repo):
    other, before = repo.model(2.0, repo.outside / "model.onnx"), repo.snapshot()
    flags = [f"--ort-model={other}", "--ort-threads=1"]
    assert repo.pytest(*flags, "--ort-update").refused("would share the baseline", "--ort-against=model.onnx")
    assert repo.snapshot() == before
    assert repo.pytest(*flags, "--ort-against=model.onnx").outcome == REGRESSED
    assert repo.pytest(*flags, f"--ort-baselines={repo.outside}/own").outcome == (0, "new", "none")


def test_a_moved_test_module_keeps_the_baseline_of_its_own_model_only(project, script):
    source = "@pytest.mark.ort_model({!r})\n@pytest.mark.ort_threads(1)\ndef test_it(ortperf): ortperf()"
    project.model(1.0, "a.onnx")
    project.model(3.0, "b.onnx")
    project.tests(source.format("a.onnx"), "one/test_it.py")
    project.pytest()
    (project.root / "one/test_it.py").unlink()
    project.model(2.0, "a.onnx")
    for model, verdict in (("a.onnx", "regressed"), ("b.onnx", "new")):
        project.tests(source.format(model), "two/test_it.py")
        assert project.pytest().case["verdict"] == verdict


def gating(project, *models, test="test_it"):
    project.settings("threads = 1")
    project.tests(f"@pytest.mark.ort_model(*{models})\ndef {test}(ortperf): ortperf()")
    return {case["model"]: case["verdict"] for case in project.pytest().cases.values()}


def test_a_moved_model_that_is_named_in_a_tests_id(project, script):
    project.model(1.0, "models/a.onnx")
    project.model(3.0, "models/b.onnx")
    gating(project, "models")
    project.commit()
    project.git("mv", "models/a.onnx", "models/c.onnx")
    project.commit()
    project.model(2.0, "models/c.onnx")
    assert gating(project, "models") == {"models/b.onnx": "ok", "models/c.onnx": "regressed"}


@pytest.mark.parametrize("step", [1, -1], ids=["gained", "lost"])
def test_a_marker_that_gained_or_lost_a_model(project, script, step):
    before, after = [["a.onnx"], ["a.onnx", "b.onnx"]][::step]
    project.model(1.0, "a.onnx")
    project.model(3.0, "b.onnx")
    gating(project, *before)
    project.model(2.0, "a.onnx")
    assert gating(project, *after) == {"a.onnx": "regressed"} | ({"b.onnx": "new"} if step == 1 else {})


def test_a_renamed_test_keeps_the_baseline_of_its_own_model_only(project, script):
    project.model(1.0, "a.onnx")
    gating(project, "a.onnx", test="test_before")
    project.model(2.0, "a.onnx")
    project.model(3.0, "b.onnx")
    assert gating(project, "a.onnx", test="test_after") == {"a.onnx": "regressed"}
    assert gating(project, "b.onnx", test="test_other") == {"b.onnx": "new"}


def test_a_model_that_was_not_built_here_lends_its_baseline_to_no_namesake(project, script):
    project.write(".gitignore", "build/")
    project.commit()
    for cost, name in ((1.0, "small"), (2.0, "large")):
        path = project.model(cost, f"build/{name}/model.onnx")
        assert project.pytest(f"--ort-model={path}", "--ort-threads=1").outcome == (0, "new", "none")
        path.unlink()
