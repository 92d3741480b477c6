"""Git LFS, an S3 server on loopback, and the workflows in the docs."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import graphs

pytestmark = pytest.mark.extended


def test_an_old_model_comes_from_git_lfs(project, script):
    project.git("lfs", "install", "--skip-repo")
    project.git("init")
    project.git("lfs", "track", "*.onnx")
    project.model(1.0)
    project.gate()
    project.commit()
    project.model(1.5)
    project.commit()
    assert project.git("show", "HEAD~1:model.onnx").startswith("version https://git-lfs")
    project.clone()
    project.setenv(GIT_LFS_SKIP_SMUDGE=1)
    ran = project.gate("--ort-offline")
    assert ran.outcome == (1, "incomparable", "none") and "Git LFS" in ran.case["message"]
    assert project.gate().outcome == (1, "regressed", "replay")


@pytest.fixture
def bucket(project):
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    project.setenv(AWS_ENDPOINT_URL="http://{}:{}".format(*server.get_host_and_port()), AWS_DEFAULT_REGION="eu-west-1")
    project.setenv(AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test", AWS_EC2_METADATA_DISABLED="true")
    s3fs.S3FileSystem(skip_instance_cache=True).mkdir("models", region_name="eu-west-1")
    yield "s3://models/team"
    server.stop()


def test_a_built_model_is_replayed_from_s3(project, bucket):
    project.settings(f'store = "{bucket}"\nthreads = 1')
    project.write(".gitignore", "build/")
    project.tests("""
        @pytest.fixture
        def built(): return "build/model.onnx"
        def test_it(ortperf, built): ortperf(model=built)
    """)
    graphs.save_external(graphs.layers(2), project.root / "build/model.onnx")
    assert project.pytest(separately=True).outcome == (0, "new", "none")
    project.commit()
    project.clone()
    graphs.save_external(graphs.layers(20), project.root / "build/model.onnx")
    assert project.pytest("--ort-offline", separately=True).outcome == (1, "incomparable", "none")
    assert project.pytest(separately=True).outcome == (1, "regressed", "replay")


def test_the_workflows_in_the_docs_pass_actionlint(tmp_path):
    assert shutil.which("actionlint"), "install actionlint"
    blocks = re.findall(r"```yaml\n(# \.github/.*?)```", (Path(__file__).parents[2] / "docs/ci.md").read_text(), re.S)
    assert len(blocks) == 2
    for index, block in enumerate(blocks):
        (tmp_path / f"{index}.yml").write_text(block)
    subprocess.run(["actionlint", *tmp_path.iterdir()], check=True, timeout=120)
