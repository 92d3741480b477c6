"""A team's CI, with real repositories."""

import json
import shutil

import pytest

from tests import graphs

REGRESSED = (1, "regressed", "replay")


def test_a_fresh_clone_finds_the_old_model_in_history(repo):
    repo.model(1.5)
    repo.commit()
    repo.clone()
    assert repo.gate().outcome == REGRESSED
    assert repo.gate("--ort-against=git:HEAD~1").outcome == REGRESSED
    assert repo.git("status", "--porcelain") == ""


def test_a_shallow_clone_fetches_what_it_needs_or_names_the_setting(repo):
    for cost in (1.2, 1.3, 1.5):
        repo.model(cost)
        repo.commit()
    repo.clone("--depth=1")
    ran = repo.gate("--ort-offline")
    assert ran.outcome == (1, "incomparable", "none") and "fetch-depth: 0" in ran.case["message"]
    assert repo.gate().outcome == REGRESSED


def test_external_data_is_in_the_digest_the_cache_and_git(project, script):
    path = graphs.save_external(graphs.layers(2), project.root / "models/m.onnx")
    flags = ["--ort-model=models", "--ort-threads=1", "--ort-tolerance=outputs=1%"]
    project.pytest(*flags)
    project.commit()
    data = path.with_name("weights.data")
    data.write_bytes(data.read_bytes()[4:] + bytes(4))
    assert "differs from the old version's" in project.pytest(*flags).case["message"]
    project.commit()
    project.clone()
    ran = project.pytest(*flags)
    assert ran.outcome == REGRESSED and "differs from the old version's" in ran.case["message"]


@pytest.fixture
def slowed_branch(repo):
    repo.git("switch", "-c", "feature")
    repo.model(1.5)
    repo.gate("--ort-update")
    repo.commit()
    repo.git("switch", "main")
    return repo


def test_a_branch_is_not_judged_by_its_own_update(slowed_branch):
    repo = slowed_branch
    repo.clone("--branch=feature")
    assert repo.gate().outcome == (0, "ok", "stored")
    ran = repo.gate("--ort-base=main", f"--ort-markdown={repo.outside}/r.md")
    assert (*ran.outcome, ran.case["accepted"]) == (0, "regressed", "replay", True)
    assert "1 regressed (accepted)" in (repo.outside / "r.md").read_text().splitlines()[0]
    repo.model(2.0)
    assert repo.gate("--ort-base=main").outcome == REGRESSED


@pytest.mark.parametrize(
    ("authors_costs", "on_the_runner", "accepted"),
    [([1.001], 1.95, False), ([1.5], 1.53, True), ([1.5], 1.7, False), ([1.2, 1.5], 1.5, True), ([0.7], 1.1, False)],
)
def test_an_update_accepts_only_the_slowdown_that_it_saw(repo, script, authors_costs, on_the_runner, accepted):
    repo.git("switch", "-c", "feature")
    for cost in authors_costs:
        repo.model(cost)
        repo.gate("--ort-update")
    repo.commit()
    repo.setenv(CI="true")
    script.become("the runner")
    script.factor = lambda load, call: 1 if load["cost"] == 1 else on_the_runner / load["cost"]
    ran = repo.gate("--ort-base=main")
    assert (*ran.outcome, ran.case["accepted"]) == (int(not accepted), "regressed", "replay", accepted)
    if not accepted:
        assert "accept:  ortperf baselines accept" in ran.case["message"] and "--ort-update" not in ran.case["message"]
        assert repo.ortperf("baselines", "accept", repo.outside / "report.json").code == 0
        assert repo.gate("--ort-base=main").case["accepted"]
        assert f"+{(on_the_runner - 1) * 100:.1f}%, replayed" in repo.ortperf("baselines", "diff", "main").text


def test_an_update_that_compared_nothing_accepts_no_slowdown(repo):
    repo.git("switch", "-c", "feature")
    repo.baseline_path().unlink()
    repo.model(1.5)
    repo.gate()
    assert repo.gate("--ort-base=main").outcome == REGRESSED


def test_an_update_accepts_the_outputs_and_the_size_that_it_saw(repo):
    flags = ["--ort-tolerance=outputs=0%", "--ort-tolerance=size=0%"]
    repo.git("switch", "-c", "feature")
    repo.model(scale=1.37, note="larger")
    repo.gate("--ort-update", *flags)
    assert repo.gate("--ort-base=main", *flags).case["accepted"]


def test_a_case_that_a_branch_does_not_change_is_not_judged_by_stored_times(repo, script):
    repo.git("switch", "-c", "feature")
    repo.write("README.md", "Only this has changed.")
    script.factor = lambda load, call: 10
    ran = repo.gate("--ort-base=main")
    assert ran.outcome == (0, "unchanged", "none") and "this branch changes nothing" in ran.case["message"]
    assert repo.gate("--ort-base=none").outcome == (1, "regressed", "stored")


def test_deleting_the_baseline_does_not_escape_the_base(slowed_branch):
    slowed_branch.git("switch", "feature")
    slowed_branch.baseline_path().unlink()
    assert slowed_branch.gate("--ort-base=main").outcome == REGRESSED
    assert slowed_branch.gate("--ort-base=mian").refused("Did you mean 'main'?")


def test_an_update_does_not_excuse_an_old_model_that_was_not_found(project, script):
    project.write(".gitignore", "*.onnx")
    for cost in (1.0, 2.0):
        project.model(cost)
        project.gate("--ort-update")
        project.commit()
    project.forget_cache()
    project.setenv(CI="true")
    ran = project.gate("--ort-base=HEAD~1")
    assert (
        ran.outcome == (1, "incomparable", "none") and "--ort-base=none" in ran.text and "--ort-update" not in ran.text
    )
    assert project.gate("--ort-base=none").code == 0


def test_different_work_on_a_branch_can_be_accepted(repo):
    repo.git("switch", "-c", "feature")
    repo.model(1.0, shape="batch, 8")
    ran = repo.gate("--ort-base=main")
    assert ran.outcome == (1, "incomparable", "none") and "accept:  " in ran.text
    repo.gate("--ort-update")
    assert repo.gate("--ort-base=main").code == 0


def test_a_shallow_clone_is_deepened_behind_a_commit_that_was_made_in_it(repo):
    repo.model(1.5)
    repo.commit()
    repo.clone("--depth=1")
    repo.commit("one that the remote doesn't know")
    assert repo.gate().outcome == REGRESSED


def test_a_shallow_clone_is_judged_by_the_merge_base_and_not_the_tip(repo):
    fork = repo.git("rev-parse", "HEAD")
    repo.git("switch", "-c", "feature")
    repo.model(1.5)
    for _ in range(12):
        repo.commit()
    repo.git("switch", "main")
    repo.model(3.0)
    repo.gate("--ort-update")
    repo.commit()
    repo.clone("--depth=1", "--no-single-branch", "--branch=feature")
    assert repo.gate("--ort-base=origin/main", "--ort-offline").refused("fetch-depth: 0")
    repo.commit("one that the remote doesn't know")
    ran = repo.gate("--ort-base=origin/main")
    assert (ran.outcome, ran.report["base"]["commit"]) == (REGRESSED, fork)


@pytest.mark.parametrize("service", ["github", "github without an event", "gitlab"])
def test_a_pull_requests_base_is_found_in_a_shallow_clone(slowed_branch, service):
    repo = slowed_branch
    base, head = repo.git("rev-parse", "main"), repo.git("rev-parse", "feature")
    repo.git("switch", "-c", "trial")
    repo.git("merge", "--no-ff", "feature")
    repo.clone("--depth=1", "--branch=trial")
    event = repo.write(
        repo.outside / "event.json", json.dumps({"pull_request": {"head": {"sha": head}, "base": {"sha": "0" * 40}}})
    )
    if service == "gitlab":
        repo.setenv(CI_MERGE_REQUEST_TARGET_BRANCH_NAME="main", CI_MERGE_REQUEST_DIFF_BASE_SHA=base)
    else:
        repo.setenv(GITHUB_BASE_REF="main", GITHUB_EVENT_PATH=event if service == "github" else "")
    ran = repo.gate()
    assert (*ran.outcome, ran.case["accepted"]) == (0, "regressed", "replay", True)
    assert ran.report["base"] == {"ref": "main", "commit": base}


def test_a_store_keeps_a_model_that_git_ignores(project, script):
    project.write(".gitignore", "*.onnx")
    project.model(1.0)
    project.commit()
    assert "is ignored by git" in project.gate().text
    store = project.outside / "store"
    project.settings(f'store = "{store}"')
    assert "is ignored by git" not in project.gate("--ort-update").text
    project.commit()
    project.clone()
    project.model(1.5)
    assert project.gate().outcome == REGRESSED
    project.forget_cache()
    next(store.glob("*/model")).write_bytes(graphs.costing(1.5).SerializeToString())
    ran = project.gate()
    assert ran.outcome == (1, "incomparable", "none") and "doesn't match its digest" in ran.case["message"]


def test_a_store_that_cannot_be_written_records_nothing(project, script):
    project.model()
    project.write("store", "a file")
    ran = project.gate("--ort-store=store")
    assert ran.outcome == (1, "error", "none") and not project.baseline_path().exists()


def test_reports_of_shards_and_machines_are_accepted_without_measuring(repo, script):
    repo.model(1.5)
    repo.model(name="second.onnx")
    repo.setenv(CI="true")
    for cpu, model in (("runner", "model.onnx"), ("gpu runner", "model.onnx"), ("runner", "second.onnx")):
        script.become(cpu)
        assert repo.pytest(f"--ort-model={model}", "--ort-threads=1").code == 1
        shutil.copy(repo.outside / "report.json", repo.outside / f"shard {cpu} {model}.json")
    script.loads.clear()
    ran = repo.ortperf("baselines", "accept", *repo.outside.glob("shard*"))
    assert (ran.code, script.loads) == (0, []) and "Updated 2 baselines" in ran.text
    assert [entry["class"]["cpu"] for entry in repo.record()["machines"]] == ["gpu runner", "runner"]
    assert repo.gate().outcome == (0, "ok", "stored")
    diff = repo.ortperf("baselines", "diff").text
    assert "~ model.onnx[cpu-t1]  +50.0%, replayed" in diff and "+ second.onnx[cpu-t1]" in diff
    assert repo.ortperf("baselines", "list").text.count("1.50 ms") == 2


def test_accepting_uploads_a_model_that_a_fixture_built(project, script):
    project.settings(f'store = "{project.outside / "store"}"\nthreads = 1')
    source = project.model(name=project.outside / "built.onnx")
    project.tests(f"def test_it(ortperf): ortperf(model=open({str(source)!r}, 'rb').read())")
    project.setenv(CI="true")
    assert project.pytest().case["verdict"] == "new"
    project.ortperf("baselines", "accept", project.outside / "report.json")
    project.forget_cache()
    project.model(2.0, source)
    assert project.pytest().outcome == REGRESSED


def test_the_command_that_ci_prints_accepts_into_the_same_places(project, script):
    project.model()
    project.setenv(CI="true")
    flags = ["--ort-baselines=perf/base", "--ort-store=kept", "--ort-json=out/r.json"]
    command = project.gate(*flags, report=False).text.split("accept:  ortperf ")[1].splitlines()[0]
    assert project.ortperf(*command.split()).code == 0
    assert project.gate(*flags, report=False).code == 0 and any(project.root.glob("kept/*/model"))


def test_accepting_a_report_of_another_model_says_so(repo):
    repo.model(2.0)
    repo.gate()
    repo.model(1.0)
    assert (
        "is not the model that was measured" in repo.ortperf("baselines", "accept", repo.outside / "report.json").text
    )


def test_a_report_cannot_write_outside_the_baselines(repo):
    report = repo.gate().report
    report["cases"][0] |= {"baseline": "../escaped.json", "id": "../escaped[cpu-t1]"}
    path = repo.write(repo.outside / "forged.json", json.dumps(report))
    assert repo.ortperf("baselines", "accept", path).refused("leads outside")


@pytest.mark.parametrize("state", ["unmerged", "added", "committed"])
def test_a_conflict_is_merged(repo, script, state):
    for branch in ("one", "two"):
        repo.git("switch", "-c", branch, "main")
        script.become(f"machine {branch}")
        repo.gate("--ort-update")
        repo.gate(f"--ort-env=BRANCH={branch}")
        repo.commit()
    repo.git("merge", "one", check=False)
    assert repo.gate().refused("ortperf baselines merge")
    if state == "added":
        repo.git("add", "-A")
    if state == "committed":
        repo.commit("the conflict, committed")
    assert repo.ortperf("baselines", "merge").code == 0
    assert len(repo.records()) == 3
    assert len(repo.records()["model.onnx[cpu-t1]"]["machines"]) == 3


def test_prune_removes_only_what_is_gone_or_asked_for(project, script):
    project.model()
    head = 'pytestmark = [pytest.mark.ort_model("model.onnx"), pytest.mark.ort_threads(1)]\n'
    project.tests(head + "".join(f"def test_{name}(ortperf): ortperf()\n" for name in "abc"))
    project.pytest()
    project.tests(head + "def test_a(ortperf): ortperf()\ndef test_b(ortperf): ortperf()")
    project.pytest("-k", "test_a", "--ort-update")
    assert "Would remove 1 baseline" in project.ortperf("baselines", "prune", "--dry-run").text
    assert len(project.records("test_it.py")) == 3
    project.ortperf("baselines", "prune", "--match", "*test_b[cpu-*")
    assert list(project.records("test_it.py")) == ["test_it.py::test_a[cpu-t1]"]


@pytest.mark.extended
def test_history_shows_creep_and_not_a_change_of_machine(repo, script):
    for step in range(1, 11):
        if step == 5:
            script.become("slower")
            script.busy = 3
        repo.model(round(1.04**step, 6))
        assert repo.gate("--ort-update", "--ort-max-time=2").code == 0
        if step != 7:  # an update that was never committed on its own
            repo.commit(f"step {step}")
    ran = repo.ortperf("history", "--json", repo.outside / "h.json")
    assert "model.onnx[cpu-t1]: +48.0% over 9 changes" in ran.text
    points = json.loads((repo.outside / "h.json").read_text())["cases"][0]["points"]
    assert [round(point["ratio"], 2) for point in points[1:]] == [1.04] * 6 + [1.08] + [1.04] * 2
    assert all(point["step"] for point in points[1:])
    repo.model(round(2 * 1.04**10, 6))
    repo.gate()
    assert "+196.0% over 10 changes" in repo.ortperf("history", "model", repo.outside / "report.json").text


def test_bisect_finds_the_commit_and_leaves_the_work_tree_alone(repo):
    good = repo.git("rev-parse", "HEAD")
    for index, cost in enumerate((1.0, 1.01, None, 1.02, 1.6, 1.61, 1.62)):
        repo.model(cost, note=str(index)) if cost else repo.write("model.onnx", b"broken")
        repo.commit(f"commit {index}")
    before = repo.snapshot()
    ran = repo.ortperf("bisect", "model.onnx", "--good", good)
    assert ran.code == 0 and "commit 4, +56.9%" in ran.text.split("First slow:")[1]
    assert repo.snapshot() == before
    assert repo.ortperf("bisect", "model.onnx", "--good", good, "--bad", "HEAD~5").code == 1


@pytest.mark.parametrize(("metric", "culprit"), [("load", "commit 3"), ("throughput", "commit 1")])
def test_bisect_follows_the_metric_that_the_tolerance_names(repo, script, metric, culprit):
    good = repo.git("rev-parse", "HEAD")
    script.load_ms = lambda load: 50.0 if load["cost"] > 2.001 else 5.0
    for index, cost in enumerate((1.0, 2.0, 2.0, 2.002, 2.002)):
        repo.model(cost, note=str(index))
        repo.commit(f"commit {index}")
    ran = repo.ortperf("bisect", "model.onnx", "--good", good, f"--tolerance={metric}=20%")
    assert ran.code == 0 and f"{culprit}, {metric} " in ran.text.split("First slow:")[1]


@pytest.mark.parametrize(
    ("tolerance", "named"),
    [("load=5%,p99=5%", "load and p99"), ("median=5%,mean=7%", "mean and median"), ("5%,p99=7%", "median and p99")],
)
def test_bisect_takes_one_metric(repo, tolerance, named):
    ran = repo.ortperf("bisect", "model.onnx", "--good=HEAD", f"--tolerance={tolerance}")
    assert ran.refused(f"--tolerance names {named}. Keep one.")


def test_a_model_in_git_is_judged_by_the_base_and_needs_no_baseline(project, script):
    project.model(1.0)
    project.commit()
    project.git("switch", "-c", "feature")
    project.setenv(CI="true")
    project.model(1.02)
    assert project.gate("--ort-base=main").outcome == (0, "ok", "replay")
    project.model(1.5)
    assert project.gate("--ort-base=main").outcome == REGRESSED
    assert not project.baseline_path().exists()
    project.gate("--ort-base=main", "--ort-update")
    assert project.gate("--ort-base=main").case["accepted"]


def test_a_branch_does_not_answer_for_what_is_on_main(repo):
    repo.model(1.5)
    repo.commit("a slow merge")
    repo.git("switch", "-c", "feature")
    repo.model(1.52)
    assert repo.gate("--ort-base=main").outcome == (0, "ok", "replay")
    ran = repo.gate()
    assert ran.outcome == REGRESSED and "97% of it was already on main" in ran.case["message"]


@pytest.mark.extended
def test_small_steps_add_up_against_the_baseline_and_each_is_named(repo):
    for step in range(1, 6):
        repo.model(round(1.03**step, 6))
        repo.commit(f"step {step}")
        repo.write("README.md", str(step))
        repo.commit("words")
        if step == 3:
            assert repo.gate("--ort-drift=10%", "--ort-tolerance=1%").code == 0
    assert repo.gate("--ort-base=HEAD~2", "--ort-drift=1%").outcome == (0, "ok", "replay")
    ran = repo.gate("--ort-drift=10%")
    assert ran.outcome == REGRESSED
    named = [(one["label"].partition(" ")[2], one["share"]) for one in ran.case["commits"]]
    assert named == [(f"step {step}", 0.2) for step in range(1, 6)]
    assert "step 4: +3.0% (20% of the slowdown)" in ran.case["message"]


@pytest.mark.parametrize(("later", "status"), [(9, 0), (30, 1)])
def test_a_large_slowdown_that_was_accepted_has_room_to_vary(repo, script, later, status):
    repo.git("switch", "-c", "change")
    repo.model(7.0)
    repo.gate("--ort-update")
    repo.commit()
    script.factor = lambda load, call: later / 7 if load["cost"] == 7 else 1
    assert repo.gate("--ort-base=main").outcome == (status, "regressed", "replay")
