"""Generated inputs, one small model for each kind. Every feed is run by the real onnxruntime."""

import hashlib

import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper

from pytest_ortperf.config.providers import CPU
from pytest_ortperf.domain.elements import ELEMENTS, pack
from pytest_ortperf.domain.errors import DifferentWork, UsageError
from pytest_ortperf.targets.model.files import graph_of
from pytest_ortperf.targets.model.inputs import real_inputs, workloads
from pytest_ortperf.targets.model.inputs.shapes import Wishes
from pytest_ortperf.worker import sessions
from tests.graphs import ones, parsed


@pytest.fixture
def graph(tmp_path):
    def read(model):
        (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
        return graph_of(tmp_path / "m.onnx")

    return read


@pytest.fixture
def feed(graph):
    def make(model, **wishes):
        made = workloads.build(graph(model), workloads.InputRequest(Wishes(**wishes))).feeds[0]
        session = ort.InferenceSession(model.SerializeToString(), providers=[CPU.full_name])
        prepared = sessions.prepare({name: pack(value) for name, value in made.items()})
        sessions.Call(session, prepared, {"io_binding": False}).run()
        return made

    return make


def taking(inputs, **weights):
    """A model that only has to be fed."""
    return parsed(f"g ({inputs}) => (float y) {{ y = Identity(one) }}", one=np.float32(1), **weights)


def shapes_of(made):
    return {name: value.shape for name, value in made.items()}


@pytest.mark.parametrize("number", [number for number in ELEMENTS if number <= 22], ids=lambda n: ELEMENTS[n].name)
def test_every_element_type(feed, number):
    name = ELEMENTS[number].name
    text = f"g ({name}[3, 5] x) => (float[3, 5] y) {{ y = Cast <to = 1> (x) }}"
    model = parsed(text if name != "string" else "g (string[3, 5] x) => (string[3, 5] y) { y = Identity(x) }", 21, 10)
    made = feed(model)["x"]
    assert (made.dtype, made.shape) == (ELEMENTS[number].dtype, (3, 5))
    assert name == "bool" or len(set(made.ravel().tolist())) > 1


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ("float[N, 3, H, W] x", (1, 3, 224, 224)),
        ("float[?, ?, ?, ?] x", (1, 3, 224, 224)),
        ("float[unk__1, unk__2, unk__3, 3] x", (1, 224, 224, 3)),
        ("uint8[?, ?, 3] image", (224, 224, 3)),
        ("float[-1, 10] x", (1, 10)),
        ("int64[batch, sequence] input_ids", (1, 128)),
        ("float[seq_len, batch, 8] x", (128, 1, 8)),
        ("float[batch_size, sequence_length] input_values", (1, 16000)),
        ("float[batch, 1, num_samples] x", (1, 1, 16000)),
        ("float[num_samples, 4] x", (1, 4)),
        ("float[batch, 80, frames] audio_features", (1, 80, 128)),
        ("string[N] text", (1,)),
        ("float[num_nodes, 16] x", (128, 16)),
        ("float[batch, num_heads, past_length, kv_cache_dim] past_key", (1, 12, 127, 64)),
        ("float x", ()),
    ],
)
def test_free_dimensions_get_a_practitioners_sizes(feed, declared, expected):
    assert list(shapes_of(feed(taking(declared))).values()) == [expected]


def test_unknown_rank_and_channels_come_from_the_weights(feed):
    model = parsed("g (float[] x) => (float[] y) { y = Conv(x, w) }", w=ones(2, 5, 1, 1))
    assert feed(model)["x"].shape == (1, 5, 224, 224)


def test_a_length_is_followed_through_strides_to_the_weight_that_fixes_it(feed):
    text = """g (float[b, features, frames] x) => (float[] y) {
        c = Conv <kernel_shape = [3], pads = [1, 1], strides = [2]> (x, w)
        t = Transpose <perm = [0, 2, 1]> (c)
        y = Add(t, positions)
    }"""
    assert feed(parsed(text, w=ones(4, 20, 3), positions=ones(150, 4)))["x"].shape == (1, 20, 300)


@pytest.mark.parametrize(
    ("first", "expected"), [("Identity", (128, 1, 8)), ("Transpose <perm = [1, 0, 2]>", (1, 128, 8))]
)
def test_a_recurrent_layer_tells_time_from_batch(feed, first, expected):
    text = f"""g (float[?, ?, 8] x, float[1, ?, 4] state) => (float[] y) {{
        t = {first} (x)
        y = RNN <hidden_size = 4> (t, w, r, "", "", state)
    }}"""
    assert shapes_of(feed(parsed(text, w=ones(1, 4, 8), r=ones(1, 4, 4)))) == {"x": expected, "state": (1, 1, 4)}


def test_a_layer_that_cuts_frames_shows_that_it_takes_a_sound_wave(feed):
    text = "g (float[batch, time] x) => (float[] y) { u = Unsqueeze(x, axis)\n y = Conv <strides = [160]> (u, w) }"
    assert feed(parsed(text, axis=np.array([1]), w=ones(4, 1, 400)))["x"].shape == (1, 16000)


def test_a_real_value_for_an_initializer_is_said_to_be_ignored(graph):
    model = graph(taking("float[2] x, float[2] w", w=ones(2)))
    real = real_inputs.from_argument({"x": ones(2), "w": ones(2)}, model, None)
    workload = workloads.build(model, workloads.InputRequest(real=real))
    assert list(workload.feeds[0]) == ["x"] and "ignored w: an initializer" in "; ".join(workload.decisions())


def test_tokens_stay_in_their_table_and_within_the_models_positions(feed):
    text = """g (int64[b, s] ids, int64[b, s] attention_mask, int64[b, s] token_type_ids) => (float[] y) {
        narrow = Cast <to = 6> (ids)
        shifted = Add(narrow, two)
        words = Gather(table, shifted)
        length = Shape <start = 1> (ids)
        used = Slice(positions, zero, length, zero)
        y = Add(words, used)
    }"""
    made = feed(parsed(text, table=ones(7, 4), positions=ones(40, 4), two=np.int32(2), zero=np.zeros(1, np.int64)))
    assert made["ids"].shape == (1, 40)
    assert set(made["ids"].ravel()) == {0, 1, 2, 3, 4}
    assert made["attention_mask"].all() and not made["token_type_ids"].any()


def decoder():
    model = taking(
        "int64[batch, sequence_length] input_ids, int64[batch, total] attention_mask, bool[1] use_cache_branch, "
        "int64[batch, sequence_length] position_ids, float[batch, 2, past_sequence_length, 4] past_key"
    )
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "past_sequence_length + 1"
    return model


@pytest.mark.parametrize(
    ("dims", "new", "past"), [({}, 1, 127), ({"sequence_length": 4, "past_sequence_length": 10}, 4, 10)]
)
def test_a_decoders_cache_mask_and_positions_agree(feed, dims, new, past):
    made = feed(decoder(), dims=dims)
    assert made["past_key"].shape == (1, 2, past, 4)
    assert made["attention_mask"].shape == (1, past + new)
    assert made["position_ids"].tolist() == [list(range(past, past + new))]
    assert made["use_cache_branch"].tolist() == [True]


def test_lengths_scales_rates_and_flags(feed):
    inputs = (
        "int64[b, phonemes] input, int64[b] input_lengths, float[3] scales, float[1] speed, int64 sr, bool training"
    )
    made = {name: value.tolist() for name, value in feed(taking(inputs), dims={"phonemes": 9}).items()}
    del made["input"]
    assert made == {"input_lengths": [9], "scales": [1, 1, 1], "speed": [1], "sr": 16000, "training": False}


def test_unnamed_dimensions_of_a_mask_follow_the_tokens(feed):
    made = feed(taking("int32[?, ?] input_mask, int32[?, ?] ids"), shapes={"ids": (2, 9)})
    assert shapes_of(made) == {"input_mask": (2, 9), "ids": (2, 9)}


def test_optional_inputs_and_initializers_are_not_fed(feed):
    model = taking("float[2] x, optional(float[2]) maybe, float[2] w", w=ones(2))
    assert list(feed(model)) == ["x"]


def test_sequences_maps_and_categories(feed):
    made = feed(parsed("g (seq(float[2, steps]) x) => (float[] y) { y = ConcatFromSequence <axis = 0> (x) }"))
    assert [item.shape for item in made["x"]] == [(2, 128)] * 3
    text = (
        'g (map(string, float) x) => (float[] y) { y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (x) }'
    )
    assert list(feed(parsed(text))["x"]) == ["a", "b"]
    text = (
        'g (string[20, 1] x) => (float[] y) { y = ai.onnx.ml.OneHotEncoder <cats_strings = ["p", "q"], zeros = 0> (x) }'
    )
    assert set(feed(parsed(text))["x"].ravel()) == {"p", "q"}


def test_shapes_and_counts_given_as_inputs_are_valid(feed):
    text = """g (float[2, 6] x, int64[3] target, int64[1] k, int64[4] picks)
        => (float[] y, float[] v, int64[] i, float[] z) {
        y = Reshape(x, target)
        v, i = TopK(x, k)
        z = Gather(x, picks)
    }"""
    made = feed(parsed(text))
    assert made["picks"].max() < 2 and made["k"].tolist() == [1]


def test_a_seed_gives_the_same_bytes_everywhere(graph, tmp_path):
    """Stored times hold only while this digest does. It was checked against SplitMix64 in plain Python below."""
    model = graph(taking("float[2, 3] x, int64[b, s] ids, float16[4] h"))
    digests = [workloads.build(model, workloads.InputRequest(seed=seed)).save(tmp_path / "feeds") for seed in (0, 1)]
    assert digests[0] == "a502b79d317564943eb9f1346f044ad17e9146eaee266cd222f55d8412bb2412" != digests[1]
    bits = (int.from_bytes(hashlib.sha256(b"0/x").digest()[:8], "little") + 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ bits >> shift) * factor % 2**64
    assert workloads.build(model, workloads.InputRequest()).feeds[0]["x"][0, 0] == ((bits >> 40) + 1) / 2**24


def test_a_shape_that_cannot_fit_is_refused_with_its_size(feed):
    with pytest.raises(UsageError, match=r"1000000x1000000 takes 4\.00 TB"):
        feed(taking("float[a, b] x"), dims={"a": 10**6, "b": 10**6})


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("int32[b, s] ids", "int64[b, s] input_ids, int64[b, s] attention_mask", {"ids": (1, 128)}),
        (
            "int64[b, s] ids, int64[n, m] token_type_ids",
            "int64[b, s] ids",
            {"ids": (1, 128), "token_type_ids": (1, 128)},
        ),
        ("uint8[1, 8, 9, 3] picture", "float[1, 3, 8, 9] x", {"picture": (1, 8, 9, 3)}),
        ("float[1, 64] x", "float[b, s] x", {"x": (1, 64)}),
        ("float[seq, batch, 8] x", "float[batch, seq, 8] x", {"x": (128, 1, 8)}),
        ("float[n, 3, h, w] x", "float[n, h, w, 3] x", {"x": (1, 3, 224, 224)}),
        ("float[?, 3, ?, ?] x", "float[?, ?, ?, 3] x", {"x": (1, 3, 224, 224)}),
        ("float[n, c, h, w] x", "float[n, h, w, 3] x", {"x": (1, 3, 224, 224)}),
        ("float[1, h] a, float[1, time] b", "float[1, time] c, float[1, h] d", {"a": (1, 224), "b": (1, 128)}),
        ("float[1, 3, 8, 8] x", "float[1, 3, 9, 9] x", None),
        ("int64[b, s] ids", "int64[b, s] ids, float[1, 2, 64, 4] past_key", None),
        ("int64[b, s] ids", "int64[b, s] ids, float[b, 2, past, 4] past_key", None),
    ],
)
def test_an_old_model_gets_the_same_work_or_none(graph, old, new, expected):
    old, new = graph(taking(old)), graph(taking(new))
    workload = workloads.build(new, workloads.InputRequest(), old)
    if expected is None:
        with pytest.raises(DifferentWork):
            workloads.for_old_model(workload, new, old)
    else:
        made = workloads.for_old_model(workload, new, old).feeds[0]
        assert shapes_of(made) == expected
        assert [value.dtype for value in made.values()] == [ELEMENTS[item.element].dtype for item in old.inputs]


def flattening(side):
    text = "g (float[1, 1, h, w] x) => (float[] y) { f = Flatten(x)\n y = MatMul(f, weights) }"
    return parsed(text, weights=ones(side * side, 1))


def test_other_sizes_are_tried_before_giving_up(project, script):
    project.write("model.onnx", flattening(28))
    assert "chose h=28, w=28" in project.gate().text
    assert project.gate().outcome == (0, "ok", "stored")


def test_what_cannot_be_guessed_names_the_input_and_the_flag(project, script):
    project.write("model.onnx", flattening(17))
    ran = project.gate()
    assert ran.outcome == (1, "error", "none") and "for each ? in --ort-shape x=1x1x?x?;" in ran.case["message"]
    assert project.gate("--ort-shape", "x=1x1x17x17").outcome == (0, "new", "none")


@pytest.mark.parametrize("to", [1, 16], ids=["float", "bfloat16"])
def test_outputs_that_are_not_finite_are_reported(project, script, to):
    model = parsed(f"g (float[4] x) => (float[4] y) {{ n = Neg(x)\n l = Log(n)\n y = Cast <to = {to}> (l) }}")
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", to, [4]))
    project.write("model.onnx", model)
    ran = project.gate()
    assert ran.code == 0 and "not finite (NaN or infinity): y" in ran.text


def video_model():
    """As RobustVideoMatting is exported: its states have the picture's axis names, and other sizes."""
    axes = "batch, channels, height, width"
    return parsed(
        f"""g (float[batch, 3, height, width] src, float[{axes}] r1i, float[{axes}] r2i)
            => (float[?, ?, ?, ?] r1o, float[?, ?, ?, ?] r2o) {{
            half = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(src)
            size = Shape(half)
            first = Expand(r1i, size)
            second = Expand(r2i, size)
            r1o = Add(half, first)
            r2o = Mul(r1o, second)
        }}"""
    )


def test_the_shape_of_a_state_leaves_the_picture_alone(project, script):
    project.write("model.onnx", video_model())
    ran = project.gate("--ort-shape=r1i=1x1x1x1")
    assert shapes_of(script.loads[-1]["inputs"][0]) == {"src": (1, 3, 224, 224), "r1i": (1,) * 4, "r2i": (1,) * 4}
    assert "the shape of r1i also set a size of r2i, giving 1x1x1x1" in ran.text


def test_the_least_states_are_tried_and_then_kept(project, script):
    project.write("model.onnx", video_model())
    for verdict in ("new", "ok"):
        assert project.gate().case["verdict"] == verdict
        assert shapes_of(script.loads[-1]["inputs"][0]) == {"src": (1, 3, 224, 224), "r1i": (1,) * 4, "r2i": (1,) * 4}


def test_an_input_that_follows_a_given_shape_is_shown(graph):
    model = graph(taking("int64[b, s] input_ids, int64[b, s] attention_mask, float[n] other"))
    workload = workloads.build(model, workloads.InputRequest(Wishes(shapes={"input_ids": (1, 9)})))
    assert list(workload.decisions()) == [
        "chose n=1",
        "the shape of input_ids also set a size of attention_mask, giving 1x9",
    ]


def test_a_guessed_value_is_shown_if_it_sets_the_amount_of_work(graph):
    text = """g (float[1, 2, 64, 64] embeddings, float[2] orig_im_size, float[1] gain) => (float[?, ?, ?, ?] y) {
        whole = Cast<to = 7>(orig_im_size)
        sizes = Concat<axis = 0>(front, whole)
        resized = Resize(embeddings, , , sizes)
        y = Mul(resized, gain)
    }"""
    workload = workloads.build(graph(parsed(text, front=np.array([1, 2]))), workloads.InputRequest())
    assert list(workload.decisions()) == ["guessed orig_im_size=[64, 64], which may set the amount of work"]
