"""Decoders with a cache: what the prompt and the steps are fed, and their gate."""

import numpy as np
import onnxruntime as ort
import pytest

from pytest_ortperf.domain.errors import RunError
from pytest_ortperf.targets.model.files import graph_of
from pytest_ortperf.targets.model.inputs import workloads
from pytest_ortperf.targets.model.inputs.shapes import Wishes
from pytest_ortperf.targets.model.parts import ModelFeeds, TextSize
from pytest_ortperf.worker import commands, values
from tests import decoders

KEY = "past_key_values.0.key"
REGRESSED = (1, "regressed", "replay")


class Watched(ort.InferenceSession):
    def run(self, names, feed):
        result = super().run(names, feed)
        names = [output.name for output in self.get_outputs()]
        self.calls.append((dict(feed), dict(zip(names, result, strict=True))))
        return result


@pytest.fixture
def usage(tmp_path):
    def make(model, **wishes):
        (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
        graph = graph_of(tmp_path / "m.onnx")
        return ModelFeeds(graph, workloads.build(graph, workloads.InputRequest(Wishes(**wishes))), tmp_path / "feeds")

    return make


@pytest.fixture
def written(usage):
    """The feeds and outputs of a prompt of 5 tokens and of 4 calls after it, in a text of 3 steps."""

    def write(model, **wishes):
        session = Watched(model.SerializeToString())
        session.calls = []
        _, steps = usage(model, **wishes).text_parts(TextSize(5, 3))
        feeds = values.load(steps.request.feeds)
        (call,) = commands.calls_for(session, feeds, {"io_binding": False}, steps.request.feedback)
        for _ in range(4):
            call.run()
        return zip(*session.calls, strict=True)

    return write


def test_each_step_gets_the_last_ones_cache_and_the_text_then_starts_again(written):
    feeds, outputs = written(decoders.plain())
    assert [feed["input_ids"].shape[1] for feed in feeds] == [5, 1, 1, 1, 1]
    assert [feed[KEY].shape[2] for feed in feeds] == [0, 5, 6, 7, 5]
    assert [feed["attention_mask"].sum() for feed in feeds] == [5, 6, 7, 8, 6]
    assert [feed["position_ids"].tolist() for feed in feeds] == [[[0, 1, 2, 3, 4]], [[5]], [[6]], [[7]], [[5]]]
    assert all(feeds[step + 1][KEY] is outputs[step]["present.0.key"] for step in range(3))


def test_a_merged_decoder_takes_one_branch_for_the_prompt_and_the_other_for_steps(written):
    feeds, _ = written(decoders.merged())
    assert [feed["use_cache_branch"].item() for feed in feeds] == [False, True, True, True, True]
    assert [feed[KEY].shape[2] for feed in feeds[1:]] == [5, 6, 7, 5]


def test_an_encoders_cache_comes_from_the_prompt_and_stays(written):
    feeds, outputs = written(decoders.with_an_encoder(), dims={"encoder_sequence_length": 300})
    from_the_prompt = outputs[0]["present.0.encoder.key"]
    assert from_the_prompt.shape == (1, 4, 300, 16)
    assert all(feed["past_key_values.0.encoder.key"] is from_the_prompt for feed in feeds[1:])
    assert [feed["past_key_values.0.decoder.key"].shape[2] for feed in feeds] == [0, 5, 6, 7, 5]


def test_group_query_attention_shows_what_its_inputs_are(written):
    feeds, _ = written(decoders.grouped())
    assert [feed["k0"].shape for feed in feeds] == [(1, 2, length, 16) for length in (0, 5, 6, 7, 5)]
    assert [(feed["used"].item(), feed["span"].item()) for feed in feeds] == [(4, 5), (5, 6), (6, 7), (7, 8), (5, 6)]


@pytest.mark.parametrize("length", ["past_sequence + sequence", "sequence + past_sequence", "s21 + sequence"])
def test_a_cache_that_is_declared_with_the_masks_formula(usage, length):
    model = decoders.plain(past=f'"{length}"', total=f'"{length}"')
    (feed,) = usage(model).workload.feeds
    assert [feed[name].shape for name in ("input_ids", KEY, "attention_mask")] == [(1, 1), (1, 4, 127, 16), (1, 128)]
    assert ort.InferenceSession(model.SerializeToString()).run(None, feed)[1].shape == (1, 4, 128, 16)


def test_an_encoders_cache_is_as_long_as_its_output(usage):
    (feed,) = usage(decoders.with_an_encoder(), dims={"encoder_sequence_length": 300}).workload.feeds
    assert feed["past_key_values.0.encoder.value"].shape == (1, 4, 300, 16)


@pytest.mark.extended
def test_logits_for_every_position_fail_on_the_first_token(project):
    project.write("model.onnx", decoders.plain(vocabulary=8000))
    recorded = project.gate("--ort-max-time=0.01")
    assert "a prompt of 64 tokens, then 16 new tokens" in recorded.text
    project.write("model.onnx", decoders.plain(vocabulary=8000, every_position=True))
    ran = project.gate("--ort-tolerance=50%")
    assert ran.outcome == REGRESSED and list(ran.cases) == list(recorded.cases)
    assert ran.case["comparisons"]["first_token"]["ratio"] > 2
    assert "MatMul" in ran.case["message"].splitlines()[0] and "first_token ~" in ran.case["message"].splitlines()[0]


def slower_in(script, feedback):
    """Doubles the new model's time for the steps, which have feedback, or for the prompt."""

    def factor(load, call):
        return 2 if load["cost"] > 1 and load["part"] and bool(load["part"]["feedback"]) == feedback else 1

    script.factor = factor


@pytest.mark.parametrize(("metric", "ratio"), [("first_token", 2), ("tokens", 0.5)])
def test_both_metrics_are_gated_by_default_in_a_replay(project, script, metric, ratio):
    project.write("model.onnx", decoders.plain())
    assert project.gate().case["metrics"]["tokens_per_s"] == 1000
    project.write("model.onnx", decoders.plain(1.0001))
    slower_in(script, feedback=metric == "tokens")
    ran = project.gate()
    assert ran.outcome == REGRESSED
    assert [check["metric"] for check in ran.case["checks"] if check["answer"] == "failed"] == [metric]
    assert ran.case["comparisons"][metric]["ratio"] == pytest.approx(ratio, 0.01)


@pytest.mark.parametrize(("crashing", "verdict"), [({1.0001}, "incomparable"), ({1}, "ok"), ({1, 1.0001}, "ok")])
def test_a_crash_in_mid_generation_is_held_against_the_side_that_crashed(project, script, crashing, verdict):
    project.write("old.onnx", decoders.plain())
    project.write("model.onnx", decoders.plain(1.0001))

    def factor(load, call):
        if load["part"] and load["part"]["feedback"]:
            load["steps"] = load.get("steps", 0) + 1
            if load["cost"] in crashing and load["steps"] > 20:
                raise RunError("index out of range")
        return 1

    script.factor = factor
    ran = project.gate("--ort-against=old.onnx")
    assert (ran.code, ran.case["verdict"]) == (int(verdict != "ok"), verdict) and "index out of range" in ran.text


def test_a_metric_that_has_passed_leaves_the_further_pairs_to_the_others(project, script):
    project.write("old.onnx", decoders.plain())
    project.write("model.onnx", decoders.plain(1.0001))
    script.factor = lambda load, call: 1.051 if load["cost"] > 1 and not load["part"] else 1
    ran = project.gate("--ort-against=old.onnx", "--ort-max-time=5")
    assert ran.outcome == (0, "inconclusive", "replay") and ran.case["comparisons"]["tokens"]["verdict"] == "ok"
    assert len(script.loads) > 12 and not any(load["part"] for load in script.loads[8:-2])


def test_a_budget_for_tokens_is_a_floor_and_needs_a_decoder(project, script):
    project.write("model.onnx", decoders.merged(10))
    assert project.gate("--ort-budget=tokens=90/s, first_token=11ms").outcome == (0, "new", "none")
    assert project.gate("--ort-budget=tokens=110").case["verdict"] == "over_budget"
    assert project.gate("--ort-budget=first_token=9ms").case["verdict"] == "over_budget"
    project.model(name="other.onnx")
    ran = project.pytest("--ort-model=other.onnx", "--ort-threads=1", "--ort-budget=tokens=1")
    assert ran.code == 1 and "it needs a decoder with a cache" in ran.text


def test_the_length_of_the_text_can_be_set_within_the_models_positions(project, script):
    project.write("model.onnx", decoders.plain(positions=40))
    assert "a prompt of 24 tokens, then 16 new tokens" in project.gate().text
    ran = project.gate("--ort-option=prompt_tokens=30", "--ort-option=new_tokens=3")
    assert ran.code == 0 and "a prompt of 30 tokens, then 3 new tokens" in ran.text
    ran = project.gate("--ort-option=prompt_tokens=40")
    assert ran.code and "positions for 40 tokens" in ran.text
    assert project.gate("--ort-option=new_tokens=1000000").refused("limit of 4,096")


def test_a_shorter_prompt_hides_no_slowdown(project, script):
    project.write("model.onnx", decoders.plain())
    project.gate()
    project.write("model.onnx", decoders.plain(1.0001))

    def factor(load, call):
        is_prompt = load["part"] and not load["part"]["feedback"]
        return np.size(load["part"]["inputs"][0]["input_ids"]) * (2 if load["cost"] > 1 else 1) if is_prompt else 1

    script.factor = factor
    project.settings("option = { prompt_tokens = 8 }")
    ran = project.gate()
    assert ran.outcome == REGRESSED and "both versions on today's prompt_tokens" in ran.case["message"]
