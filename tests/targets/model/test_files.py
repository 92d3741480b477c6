"""Models on disk, and the cache of old ones."""

import os
import subprocess
import sys

import onnx
import onnxruntime as ort
import pytest

from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.targets.model.files import ModelReader
from pytest_ortperf.targets.model.places.cache import ModelCache
from pytest_ortperf.versions.version import Cache
from pytest_ortperf.worker.reference import _field, _varint
from tests import graphs


def test_every_external_file_is_in_the_digest_and_must_be_whole(tmp_path):
    path = graphs.save_external(graphs.layers(3), tmp_path / "m.onnx", one_file=False)
    reader = ModelReader()
    before = reader.files(path)
    assert len(before.external) == 3 and before.size == sum(item.stat().st_size for item in tmp_path.iterdir())
    last = before.paths[-1]
    last.write_bytes(bytes(last.stat().st_size))
    assert before.has_changed() and reader.files(path).digest != before.digest
    last.write_bytes(b"short")
    with pytest.raises(UsageError, match="is truncated"):
        reader.files(path)
    last.unlink()
    with pytest.raises(UsageError, match=r"external data .* doesn't exist"):
        reader.files(path)


@pytest.mark.parametrize("location", ["../secret", "/etc/passwd", "C:\\secret", "a\\..\\..\\secret"])
def test_external_data_cannot_lead_out_of_the_models_folder(tmp_path, location):
    model = onnx.load(graphs.save_external(graphs.layers(1), tmp_path / "m.onnx"), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(UsageError, match="outside its folder"):
        ModelReader().files(tmp_path / "m.onnx")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_reading_a_model_does_not_load_its_weights(tmp_path):
    size = 400 << 20
    tensor = _field(8, "big") + b"\x4a" + _varint(size)
    initializer = b"\x2a" + _varint(len(tensor) + size) + tensor
    with (tmp_path / "big.onnx").open("wb") as file:
        file.write(graphs.costing(1).SerializeToString() + b"\x3a" + _varint(len(initializer) + size) + initializer)
        file.truncate(file.tell() + size)
    code = (
        "import sys, pathlib; from pytest_ortperf.targets.model.files import ModelReader; "
        "path = pathlib.Path(sys.argv[1]); reader = ModelReader(); reader.files(path); "
        "assert 'big' in reader.graph(path).constants; "
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    assert int(subprocess.check_output([sys.executable, "-c", code, tmp_path / "big.onnx"], timeout=120)) < 100_000


@pytest.mark.extended
def test_an_ort_file_is_gated_and_replayed(project):
    for count in (1, 12):
        options = ort.SessionOptions()
        options.optimized_model_filepath = str(project.root / "model.ort")
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        ort.InferenceSession(graphs.layers(count).SerializeToString(), options, providers=["CPUExecutionProvider"])
        ran = project.pytest("--ort-model=model.ort", "--ort-threads=1")
    assert ran.outcome == (1, "regressed", "replay")


def test_a_model_behind_the_hubs_symlinks_keeps_its_name(project, script):
    real = graphs.save_external(graphs.layers(1), project.outside / "blobs/m.onnx")
    snapshot = project.outside / "snapshots/abc"
    snapshot.mkdir(parents=True)
    for name, blob in (("encoder.onnx", real), ("weights.data", real.with_name("weights.data"))):
        (snapshot / name).symlink_to(blob.rename(blob.with_name(f"{len(name)}{name[0]}")))
    ran = project.pytest("--ort-model", snapshot / "encoder.onnx", "--ort-threads=1")
    assert (*ran.outcome, ran.case["id"]) == (0, "new", "none", "encoder.onnx[cpu-t1]")
    assert str(project.outside) not in project.baseline_path("encoder.onnx").read_text()


def test_the_cache_copies_and_drops_what_was_used_least_recently(project):
    reader = ModelReader()
    models = [reader.files(project.write(f"{seed}.onnx", graphs.layers(1, seed=seed))) for seed in range(3)]
    shared = Cache(models[0].size * 2.5, spare_folder=lambda: project.outside)
    cache = ModelCache(reader, shared)
    for age, model in enumerate(models[:2]):
        cache.keep(model)
        os.utime(project.cache / "models" / model.digest, (age, age))
    assert not cache.get(models[0].digest).path.samefile(models[0].path)
    shared.release()
    cache.keep(models[2])
    shared.release()
    assert [cache.get(model.digest) is not None for model in models] == [True, False, True]
