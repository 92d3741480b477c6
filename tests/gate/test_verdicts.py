"""Every situation and verdict, decided exactly under a scripted clock."""

import pytest

from pytest_ortperf.system import host
from pytest_ortperf.targets.model.inputs.conventions import DEFAULT_SIZES
from pytest_ortperf.worker import messages

pytestmark = pytest.mark.usefixtures("script")


@pytest.fixture
def recorded(project, script):
    project.model(1.0)
    assert project.gate().outcome == (0, "new", "none")
    return project


@pytest.mark.parametrize(
    ("cost", "code", "verdict"), [(1.10, 1, "regressed"), (1.025, 0, "ok"), (1.0, 0, "ok"), (0.8, 0, "improved")]
)
def test_a_changed_model_is_replayed(recorded, cost, code, verdict):
    recorded.model(cost, note="new bytes")
    before = recorded.snapshot()
    ran = recorded.gate()
    assert ran.outcome == (code, verdict, "replay")
    assert ran.case["ratio_low"] < ran.case["ratio"] == pytest.approx(cost) and cost < ran.case["ratio_high"]
    assert ran.case["latency_ms"]["median"] == pytest.approx(cost)
    assert recorded.snapshot() == before


def test_a_replay_cancels_what_the_machine_does(recorded, script):
    script.busy = 3
    recorded.model(1.0, note="new bytes")
    assert recorded.gate().outcome == (0, "ok", "replay")


def test_an_update_accepts_a_regression_and_keeps_its_ratio(recorded):
    recorded.model(1.5)
    ran = recorded.gate("--ort-update")
    assert (*ran.outcome, ran.case["accepted"]) == (0, "regressed", "replay", True)
    assert recorded.record()["lineage"]["ratio"] == pytest.approx(1.5)
    assert recorded.gate().outcome == (0, "ok", "stored")


def test_an_update_leaves_what_did_not_change_byte_identical(recorded, script):
    before = recorded.snapshot()
    script.busy = 1.1
    assert recorded.gate("--ort-update").outcome == (0, "ok", "stored")
    assert recorded.snapshot() == before


def test_a_slowdown_at_the_limit_is_inconclusive(recorded):
    recorded.model(1.05)
    ran = recorded.gate("--ort-max-time=2")
    assert ran.outcome == (0, "inconclusive", "replay")
    assert "only a change beyond +6" in ran.case["message"]
    assert recorded.gate("--ort-max-time=2", "--ort-strict").outcome == (1, "inconclusive", "replay")


def test_one_slow_call_in_ten_fails_on_the_mean(recorded, script):
    script.factor = lambda load, call: 6 if load["cost"] > 1 and call % 10 == 9 else 1
    recorded.model(1.001)
    ran = recorded.gate()
    assert ran.outcome == (1, "regressed", "replay")
    assert ran.case["comparisons"]["median"]["verdict"] == "ok"
    assert "mean latency" in ran.case["message"]


def test_one_unlucky_process_is_no_regression(recorded, script):
    first = len(script.loads)
    script.factor = lambda load, call: 2 if load["index"] == first else 1
    recorded.model(1.0, note="new bytes")
    assert recorded.gate().outcome == (0, "ok", "replay")


def test_warm_up_lasts_until_calls_stop_getting_faster(project, script):
    script.factor = lambda load, call: max(1, 30 * 0.85**call)
    project.model(5.0)
    assert project.gate().case["latency_ms"]["p90"] == pytest.approx(5.0)


def test_a_model_of_twenty_seconds_gets_its_verdict_in_a_few_calls(project, script):
    project.model(20_000)
    project.gate()
    assert script.calls == 1
    project.model(20_000, note="new bytes")
    assert project.gate().outcome == (0, "ok", "replay")
    assert script.calls - 1 <= 8


def test_a_huge_regression_is_not_run_the_usual_number_of_times(recorded, script):
    slow_calls = []
    script.factor = lambda load, call: (
        slow_calls.append(call) or 1 if load["cost"] > 1 and "enable_profiling" not in load["spec"]["attributes"] else 1
    )
    recorded.model(300)
    assert recorded.gate().outcome == (1, "regressed", "replay")
    assert len(slow_calls) <= 10


def test_ci_records_nothing_and_says_how_to(project):
    project.setenv(CI="true")
    project.model()
    ran = project.gate()
    assert ran.outcome == (1, "new", "none")
    assert f"ortperf baselines accept {project.outside / 'report.json'}" in ran.case["message"]
    assert not project.baseline_path().exists()
    assert project.gate("--ort-update").outcome == (0, "new", "none")
    assert project.baseline_path().exists()


def test_another_machine_compares_nothing_until_it_has_times(recorded, script):
    script.become("another")
    script.busy = 4
    ran = recorded.gate()
    assert (*ran.outcome, ran.case["ratio"]) == (0, "unchanged", "none", None)
    assert "Nothing was compared" in ran.case["message"]
    assert recorded.gate("--ort-method=stored").outcome == (1, "incomparable", "none")
    assert recorded.gate("--ort-method=replay").outcome == (0, "ok", "replay")
    recorded.gate("--ort-update")
    assert sorted(entry["metrics"]["median_ms"] for entry in recorded.record()["machines"]) == [1, 4]


def test_a_new_model_drops_other_machines_times_and_keeps_their_runtimes(recorded, script):
    script.become("a Mac", platform="darwin-aarch64")
    recorded.model(0.9)
    assert recorded.gate("--ort-update").outcome == (0, "improved", "replay")
    assert [entry["class"]["cpu"] for entry in recorded.record()["machines"]] == ["a Mac"]
    assert len(recorded.record()["recipe"]["runtimes"]) == 2


def test_stored_times_catch_a_change_in_the_system(recorded, script):
    script.factor = lambda load, call: 1.5
    began = script.seconds
    assert recorded.gate().outcome == (1, "regressed", "stored")
    assert script.seconds - began >= 12


def test_an_unchanged_model_that_beats_its_stored_times_says_to_record_them_again(recorded, script):
    script.factor = lambda load, call: 0.6
    ran = recorded.gate()
    assert ran.outcome == (0, "improved", "stored")
    assert "--ort-update records new times" in ran.text
    assert "records them again" not in recorded.gate("--ort-update").text
    ran = recorded.gate()
    assert (*ran.outcome, ran.case["ratio"]) == (0, "ok", "stored", 1)


def test_stored_times_wait_out_a_slow_spell(recorded, script):
    until = script.seconds + 8
    script.factor = lambda load, call: 1.6 if script.seconds < until else 1
    assert recorded.gate().outcome == (0, "ok", "stored")


@pytest.mark.parametrize("calm_moments, verdict", [(1, "inconclusive"), (10, "regressed")])
def test_one_calm_moment_does_not_show_that_the_shared_cache_was_free(recorded, script, calm_moments, verdict):
    memory = iter([2e5] * calm_moments)
    script.references_take(lambda: (1e5, next(memory, 3e5)))
    script.factor = lambda load, call: 1.5
    assert recorded.gate().outcome[1:] == (verdict, "stored")


def test_a_busy_machine_is_not_a_slow_model(recorded, script):
    script.busy, began = 1.5, script.seconds
    run = recorded.gate()
    assert (*run.outcome, run.case["ratio"]) == (0, "ok", "stored", 1)
    assert script.seconds - began < 2
    script.busy = 0.6
    assert recorded.gate().outcome == (0, "ok", "stored")


def test_a_busy_machine_does_not_excuse_a_slower_model(recorded, script):
    script.busy, script.factor = 1.5, lambda load, call: 1.5
    assert recorded.gate().outcome == (1, "regressed", "stored")


@pytest.mark.parametrize(("factor", "outcome"), [(1.0, (0, "ok")), (1.5, (0, "inconclusive"))])
def test_times_recorded_in_a_slow_spell_do_not_pass_a_slowdown(project, script, factor, outcome):
    project.model(1.0)
    script.busy = 1.5
    project.gate()
    calm_moment = len(script.loads) + 1

    def slow_again(load, call):
        script.busy = 1.0 if load["index"] < calm_moment else 1.5
        return factor

    script.busy, script.factor = 1.0, slow_again
    run = project.gate()
    assert run.outcome == (*outcome, "stored")
    assert run.case["ratio"] == pytest.approx(factor / 1.5, rel=0.01)


def test_a_model_that_gains_nothing_from_a_faster_machine_has_not_regressed(recorded, script):
    script.references_take(lambda: (0.6e5, 1.2e5))
    run = recorded.gate()
    assert run.outcome == (0, "inconclusive", "stored")
    assert "could hide a slowdown of +66.7%" in run.case["message"]


def test_the_reference_runs_on_the_core_that_the_model_has_just_used(project, script):
    project.setenv(ORTPERF_LOCKS=project.outside / "locks")
    project.model(1.0)
    project.gate()
    cores = [load["cores"] for load in script.loads[-6:]]
    assert script.reference_cores == cores
    assert cores[0] != cores[1] or len(host.allowed_cores()) == 1


@pytest.mark.parametrize(("flags", "processes"), [([], 2), (["--ort-method=replay"], 1)])
def test_times_that_will_not_be_used_are_recorded_in_one_process(project, script, flags, processes):
    project.model(1.0)
    assert project.gate(*flags).outcome == (0, "new", "none")
    assert len(script.loads) == processes


@pytest.mark.parametrize(("cost", "pairs"), [(1.0, 2), (1.2, 3)])
def test_no_pair_is_spent_on_a_verdict_that_is_sure(recorded, cost, pairs):
    recorded.model(cost, note="new bytes")
    assert recorded.gate().case["metrics"]["pairs"] == pairs


def test_two_pairs_of_a_model_that_fills_the_cache_decide_nothing_small(recorded, script):
    script.replies[messages.ReadMemory] = lambda load: messages.PeakMemory(20_000_000)
    recorded.model(1.0, note="new bytes")
    assert recorded.gate().case["metrics"]["pairs"] > 2


def test_both_sides_are_loaded_alike(recorded, script):
    recorded.model(1.0, note="new bytes")
    script.loads.clear()
    recorded.gate()
    assert [load["memory"] for load in script.loads] == [True] * 4


@pytest.mark.parametrize(
    ("flags", "memory", "is_reused"), [([], 1e6, True), ([], 1e8, False), (["--ort-budget=median=1s"], 1e6, False)]
)
def test_calls_in_turns_give_the_latency_only_of_a_small_model_without_a_budget(
    recorded, script, flags, memory, is_reused
):
    script.replies[messages.ReadMemory] = lambda load: messages.PeakMemory(int(memory))
    recorded.model(5.0, "old.onnx")
    recorded.model(5.0, note="new bytes")
    before = script.calls
    ran = recorded.gate("--ort-against=old.onnx", *flags)
    assert ran.case["metrics"]["calls"] >= 40 and ran.case["latency_ms"]["p95"] == 5
    assert (script.calls - before < 110) == is_reused


def test_a_case_that_looks_fine_is_measured_once(recorded, script):
    script.loads.clear()
    assert recorded.gate().outcome == (0, "ok", "stored")
    assert len(script.loads) == 1


def test_stored_times_hold_only_for_the_same_inputs(recorded):
    ran = recorded.gate("--ort-seed=1")
    assert ran.outcome == (0, "unchanged", "none")
    assert "inputs differ" in ran.case["message"]


def test_without_the_old_model_only_stored_times_are_left(recorded):
    recorded.forget_cache()
    recorded.model(8)
    ran = recorded.gate()
    assert ran.outcome == (1, "regressed", "stored")
    assert "isn't in the cache or git history" in ran.text
    assert recorded.gate("--ort-method=replay").outcome == (1, "incomparable", "none")
    recorded.setenv(CI="1")
    ran = recorded.gate()
    assert ran.outcome == (1, "incomparable", "none")
    assert "--ort-store" in ran.case["message"]
    assert recorded.gate("--ort-method=stored").outcome == (1, "regressed", "stored")
    assert recorded.gate("--ort-update").outcome == (0, "incomparable", "none")
    assert "ratio" not in recorded.record()["lineage"]


def test_a_changed_fixed_option_is_replayed_with_its_old_value(recorded, script):
    script.factor = lambda load, call: 2 if "graph_optimization_level" in load["spec"]["attributes"] else 1
    recorded.settings('option = { opt_level = "basic" }')
    ran = recorded.gate()
    assert ran.outcome == (1, "regressed", "replay")
    assert ran.case["changes"] == ["opt_level unset -> basic"]


def test_an_option_whose_name_only_contains_file_or_config_is_replayed(recorded):
    recorded.settings('option = { "session.profile_mode" = 1, "session.use_config" = 1, "session.model_file" = "a" }')
    changes = recorded.gate().case["changes"]
    assert changes == ["session.profile_mode unset -> 1", "session.use_config unset -> 1"]


def test_the_last_line_says_how_many_cases_were_compared(recorded):
    recorded.model(name="second.onnx")
    ours = recorded.pytest("--ort-model=.", "--ort-threads=1").text.split("= ortperf =")[1].split("\n===")[0]
    assert "1 case compared, 1 not compared." in ours.splitlines()[-1]


def test_against_needs_and_writes_no_baseline(project):
    project.setenv(CI="true")
    project.model(1.0, "old.onnx")
    project.model(1.2)
    assert project.gate("--ort-against=old.onnx").outcome == (1, "regressed", "replay")
    assert project.gate("--ort-against=old.onnx", "--ort-tolerance", "30 %").outcome == (0, "ok", "replay")
    assert not (project.root / "baselines").exists()


def test_renamed_inputs_get_the_same_work(recorded):
    recorded.model(1.0, input_name="features")
    assert recorded.gate("--ort-tolerance=outputs=0%").outcome == (0, "ok", "replay")


def test_different_work_is_never_compared(recorded):
    recorded.model(1.0, shape="batch, 8")
    ran = recorded.gate()
    assert ran.outcome == (1, "incomparable", "none")
    assert "same work" in ran.case["message"]


def test_the_baseline_keeps_the_sizes_that_were_chosen(recorded, monkeypatch):
    monkeypatch.setitem(DEFAULT_SIZES, "batch", 5)
    ran = recorded.gate()
    assert ran.outcome == (0, "ok", "stored")
    assert "chose batch=1" in ran.text


def test_an_improvement_that_is_not_recorded_is_pointed_out(recorded):
    recorded.model(0.5)
    assert "A later slowdown could hide" in recorded.gate().text


def test_the_summary_counts_baselined_cases_that_did_not_run(recorded):
    ran = recorded.pytest("--ort-model=model.onnx", "--ort-threads=default")
    assert ran.report["not_run"] == ["model.onnx[cpu-t1]"]
    assert "1 case with a baseline didn't run" in ran.text


def test_each_run_is_read_against_the_references_once(recorded, script):
    recorded.model(1.0, note="new bytes")
    script.reference_cores.clear()
    assert recorded.gate("--ort-method=stored").outcome == (0, "ok", "stored")
    assert len(script.reference_cores) == 1


@pytest.mark.parametrize(
    ("stalls", "verdict"),
    [(lambda call: call == 25, "ok"), (lambda call: call % 25 == 0, "regressed")],
    ids=["once in a process", "recurring"],
)
def test_only_a_stall_that_recurs_fails_the_mean(project, script, stalls, verdict):
    project.model(1.0, "old.onnx")
    project.model(1.0001)
    script.factor = lambda load, call: 40 if load["cost"] > 1 and stalls(call) else 1
    ran = project.gate("--ort-against=old.onnx")
    assert (ran.case["verdict"], ran.case["comparisons"]["median"]["verdict"]) == (verdict, "ok")
    assert ran.case["metrics"]["pairs"] > 2


@pytest.mark.parametrize(
    ("old", "new", "flags", "note"),
    [
        (10, 10.5, [], None),
        (25, 25.01, ["--ort-tolerance=p99=50%"], "no fewer processes can judge it. p99 needs 500 calls"),
        (10, 25, ["--ort-max-time=1"], "it seemed to be slower"),
    ],
)
def test_the_time_limit_holds_or_a_note_says_why_not(project, script, old, new, flags, note):
    project.model(old, "old.onnx")
    project.model(new)
    ran = project.gate("--ort-against=old.onnx", *flags)
    said = [one for one in ran.case["notes"] if "max-time" in one]
    assert note in said[0] if note else (not said and 15 < script.seconds <= 30)
    assert ran.code == (new > 2 * old)


def test_a_case_that_stops_early_says_what_it_ruled_out(recorded):
    recorded.model(1.045)
    ran = recorded.gate()
    assert ran.outcome == (0, "inconclusive", "replay")
    assert ran.case["ratio_high"] > 1.05
    assert "inconclusive (limit 5%, replayed, no slowdown above 6%)" in ran.text
    assert ran.case["message"].startswith("Stopped early, with no slowdown above 6%")
