"""A model that another file has replaced."""

import pytest

from pytest_ortperf.domain.replacements import replacements

OCR = ["ch_PP-OCRv4_det_infer.onnx", "ch_PP-OCRv4_rec_infer.onnx"]
NEW_OCR = ["ch_PP-OCRv5_det_mobile.onnx", "ch_PP-OCRv5_rec_mobile.onnx"]


@pytest.mark.parametrize(
    ("gone", "new", "expected"),
    [
        (["vad_v5.onnx"], ["vad_v6.onnx", "asr_v6.onnx"], {"vad_v5.onnx": "vad_v6.onnx"}),
        (["v1.9/model.onnx"], ["v2/model.onnx"], {"v1.9/model.onnx": "v2/model.onnx"}),
        (["model_fp32.onnx"], ["model_int8.onnx"], {"model_fp32.onnx": "model_int8.onnx"}),
        (OCR, NEW_OCR, dict(zip(OCR, NEW_OCR, strict=True))),
        (["encoder.onnx"], ["decoder.onnx"], {}),
        (OCR[:1], ["ch_PP-OCRv4_cls_infer.onnx"], {}),
        (["detector.onnx"], ["ranker.onnx"], {}),
        (["encoder/model.onnx"], ["decoder/model.onnx"], {}),
        (["silero_encoder_v5.onnx", "silero_decoder_v5.onnx"], ["silero_vad_v6.onnx"], {}),
    ],
)
def test_only_names_that_are_clearly_alike_are_paired(gone, new, expected):
    assert replacements(gone, new) == expected


@pytest.fixture
def replaced(project, script):
    """On a branch, not yet committed. The model has settings of its own."""
    project.model(3.0, "vad_v5.onnx")
    project.settings('threads = 1\nmodels = [{path = "vad_v5.onnx", option = {opt_level = "basic"}}]')
    project.pytest()
    project.commit()
    project.git("switch", "-c", "feature")
    (project.root / "vad_v5.onnx").unlink()
    project.model(2.0, "vad_v6.onnx", note="x" * 500)
    return project


def test_it_is_compared_with_its_successor_whether_or_not_the_list_follows(replaced):
    ran = replaced.pytest()
    assert ran.outcome == (0, "improved", "replay") and "vad_v6.onnx is gated in place of vad_v5.onnx" in ran.text
    replaced.commit()
    for listed in ("vad_v5.onnx", "vad_v6.onnx"):
        replaced.settings(f'threads = 1\nmodels = [{{path = "{listed}", option = {{opt_level = "basic"}}}}]')
        ran = replaced.pytest("--ort-base=main", "--ort-changed")
        assert ran.outcome == (0, "improved", "replay") and ran.case["id"] == "vad_v6.onnx[cpu-t1]", ran.text
        assert len(ran.case["changes"]) == 1 and ran.report["weakened"] == []


def test_a_slower_successor_fails_in_a_shallow_clone_and_on_main(replaced):
    replaced.model(6.0, "vad_v6.onnx", note="x" * 500)
    replaced.commit()
    assert replaced.pytest("--ort-drift=10%").outcome_and_ratio == (1, "regressed", "replay", 2.0)
    replaced.clone("--depth=1", "--no-single-branch")
    assert replaced.pytest("--ort-base=origin/main").outcome_and_ratio == (1, "regressed", "replay", 2.0)


def test_a_listed_model_with_no_successor_says_how_to_go_on(replaced):
    (replaced.root / "vad_v6.onnx").unlink()
    replaced.pytest().refused("vad_v5.onnx doesn't exist", "run `ortperf init`")


def test_a_model_that_is_gated_already_inherits_no_limits(project, script):
    project.model(1.0, "model_fp32.onnx")
    project.commit()
    project.model(1.0, "model_int8.onnx", note="x" * 500)
    project.settings('threads = 1\nmodels = [{path = "model_fp32.onnx", tolerance = "500%"}, "model_int8.onnx"]')
    project.commit()
    project.git("rm", "model_fp32.onnx")
    assert project.pytest().refused("model_fp32.onnx doesn't exist")
