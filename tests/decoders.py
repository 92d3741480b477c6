"""Small decoders with a cache, laid out as the common exporters lay them out. Each has 4 heads of size 16."""

import numpy as np
from onnx import helper

from tests.graphs import parsed, with_cost

_KINDS = ("key", "value")
_HEADS = """
    embedded = Gather(table, input_ids)
    split = Reshape(embedded, by_head)
    q = Transpose <perm = [0, 2, 1, 3]> (split)
"""
# Adding the mask fails unless it is as long as the cache and the new tokens together.
_ATTENTION = """
    keys = Transpose <perm = [0, 1, 3, 2]> ("present.0.key")
    scores = MatMul(q, keys)
    bias = Cast <to = 1> (attention_mask)
    wide = Unsqueeze(bias, middle)
    masked = Add(scores, wide)
    weights = Softmax(masked)
    mixed = MatMul(weights, "present.0.value")
"""
_APPEND = "".join(f'"present.0.{kind}" = Concat <axis = 2> ("past_key_values.0.{kind}", q)\n' for kind in _KINDS)


def _caches(prefix, length, layer="0", heads="4, {}, 16"):
    return ", ".join(f'float[batch, {heads.format(length)}] "{prefix}.{layer}.{kind}"' for kind in _KINDS)


def _model(inputs, outputs, nodes, cost, every_position=False, vocabulary=32, **more):
    """`nodes` end in `joined`, which has a row for each token."""
    random = np.random.default_rng(0)
    last = "Identity(joined)" if every_position else "Slice(joined, last, end, one)"
    model = parsed(
        f"""g (int64[batch, sequence] input_ids, {inputs}) => (float[batch, rows, {vocabulary}] logits, {outputs}) {{
            {nodes}
            kept = {last}
            logits = MatMul(kept, head)
        }}""",
        table=random.standard_normal((32, 64), np.float32),
        head=random.standard_normal((64, vocabulary), np.float32),
        by_head=np.array([0, 0, 4, 16]),
        by_token=np.array([0, 0, 64]),
        middle=np.array([1, 2]),
        last=np.array([-1]),
        end=np.array([2**30]),
        one=np.array([1]),
        **more,
    )
    return with_cost(cost, model)


def _joined(name):
    return f"turned = Transpose <perm = [0, 2, 1, 3]> ({name})\njoined = Reshape(turned, by_token)"


def plain(cost=1.0, past="past_sequence", total="total_sequence", positions=512, **head):
    """With `every_position`, it makes logits for the whole prompt, and not only for its last token."""
    placed = "tokens = Gather(table, input_ids)\nat = Gather(places, position_ids)\nembedded = Add(tokens, at)"
    return _model(
        f"int64[batch, {total}] attention_mask, int64[batch, sequence] position_ids, "
        + _caches("past_key_values", past),
        _caches("present", total),
        _HEADS.replace("embedded = Gather(table, input_ids)", placed) + _APPEND + _ATTENTION + _joined("mixed"),
        cost,
        places=np.zeros((positions, 64), np.float32),
        **head,
    )


def merged(cost=1.0):
    """One graph for the prompt and the steps. The branch for the prompt ignores the cache."""
    branches = [
        f"""{name} = {name}_graph () => (float[?, 4, ?, 16] {name}_key, float[?, 4, ?, 16] {name}_value) {{
            {"".join(f"{name}_{kind} = {node.format(kind)} " for kind in _KINDS)}
        }}"""
        for name, node in (
            ("then_branch", 'Concat <axis = 2> ("past_key_values.0.{}", q)'),
            ("else_branch", "Identity(q)"),
        )
    ]
    choice = f'"present.0.key", "present.0.value" = If <{", ".join(branches)}> (use_cache_branch)'
    return _model(
        f"int64[batch, total] attention_mask, {_caches('past_key_values', 'past')}, bool[1] use_cache_branch",
        _caches("present", "total"),
        _HEADS + choice + _ATTENTION + _joined("mixed"),
        cost,
    )


def with_an_encoder(cost=1.0):
    """Merged, as for Whisper: the prompt fills the encoder's cache, and the steps return that empty."""
    own, cross = "0.decoder", "0.encoder"
    nodes = f"""
        {_HEADS}
        "present.{own}.key" = Concat <axis = 2> ("past_key_values.{own}.key", q)
        "present.{own}.value" = Concat <axis = 2> ("past_key_values.{own}.value", q)
        heard, "present.{cross}.key", "present.{cross}.value" = If <
            then_branch = cached () => (float[?, 4, ?, 16] a, float[?, 4, ?, 16] b, float[?, 4, ?, 16] c) {{
                a = Add("past_key_values.{cross}.key", "past_key_values.{cross}.value")
                b = Identity(nothing)
                c = Identity(nothing)
            }},
            else_branch = fresh () => (float[?, 4, ?, 16] d, float[?, 4, ?, 16] e, float[?, 4, ?, 16] f) {{
                frames = Reshape(encoder_hidden_states, by_head)
                d = Transpose <perm = [0, 2, 1, 3]> (frames)
                e = Identity(d)
                f = Identity(d)
            }}> (use_cache_branch)
        keys = Transpose <perm = [0, 1, 3, 2]> (heard)
        scores = MatMul(q, keys)
        bias = Cast <to = 1> (encoder_attention_mask)
        wide = Unsqueeze(bias, middle)
        masked = Add(scores, wide)
        mixed = MatMul(masked, heard)
        {_joined("mixed")}
    """
    inputs = [
        "float[batch, encoder_sequence_length, 64] encoder_hidden_states",
        "int64[batch, encoder_sequence_length] encoder_attention_mask",
        _caches("past_key_values", "past_decoder_sequence_length", own),
        _caches("past_key_values", "encoder_sequence_length_out", cross),
        "bool[1] use_cache_branch",
    ]
    outputs = f"{_caches('present', 'total', own)}, {_caches('present', 'encoder_sequence_length_out', cross)}"
    return _model(", ".join(inputs), outputs, nodes, cost, nothing=np.zeros((0, 4, 1, 16), np.float32))


def grouped(cost=1.0):
    """With GroupQueryAttention, whose lengths are inputs. No name says what they or the caches are."""
    model = _model(
        "float[batch, a, b, c] k0, float[batch, a, b, c] v0, int32[batch] used, int32 span",
        "float[batch, a, d, c] k1, float[batch, a, d, c] v1",
        """
        embedded = Gather(table, input_ids)
        narrow = MatMul(embedded, half)
        joined, k1, v1 = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2> (
            embedded, narrow, narrow, k0, v0, used, span
        )
        """,
        cost,
        half=np.ones((64, 32), np.float32) / 64,
    )
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model
