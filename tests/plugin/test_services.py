"""Git LFS, servers on loopback, and other tools that a team runs us under."""

import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests import code_projects, graphs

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


def test_a_bucket_that_is_not_there_is_not_taken_for_an_empty_one(project, bucket):
    project.write("model.onnx", graphs.layers(2))
    project.gate(f"--ort-store={bucket}", separately=True)
    project.write("model.onnx", graphs.layers(20))
    project.forget_cache()
    project.setenv(CI="true")
    assert "can't be read" in project.gate("--ort-store=s3://misspelled/team", separately=True).case["message"]


@pytest.fixture
def failing_server(project):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404 if "empty" in self.path else 503)

        do_HEAD = do_GET

    project.setenv(no_proxy="127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_web_store_that_fails_is_not_taken_for_an_empty_one(project, failing_server):
    project.write("model.onnx", graphs.layers(2))
    project.gate(separately=True)
    project.write("model.onnx", graphs.layers(20))
    project.forget_cache()
    project.setenv(CI="true")
    ran = project.gate(f"--ort-store=http://me:hunter2@{failing_server}/models", separately=True)
    assert "503" in ran.case["message"] and "hunter2" not in ran.text + str(ran.report)
    assert "isn't in" in project.gate(f"--ort-store=http://{failing_server}/empty", separately=True).case["message"]


def test_a_hub_that_is_down_does_not_give_its_cached_revision_in_silence(project, failing_server):
    flags = ["--ort-model=hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx", "--collect-only"]
    assert project.pytest(*flags, separately=True).code == 0
    project.setenv(HF_ENDPOINT=f"http://{failing_server}")
    assert project.pytest(*flags, separately=True).refused("Can't download", "--ort-offline")
    assert project.pytest(*flags, "--ort-offline", separately=True).code == 0


def test_uvs_overrides_do_not_replace_the_runtime_that_was_asked_for(project):
    overrides = 'override-dependencies = ["onnxruntime==1.21.0"]\n'
    project.write("model.onnx", graphs.layers(2))
    project.write("pyproject.toml", f"[tool.uv]\n{overrides}")
    flags = ["--ort-runtime=onnxruntime==1.20.0", "--ort-max-time=0.01"]
    assert project.gate(*flags, separately=True).case["runtime"] == "onnxruntime 1.20.0"
    project.forget_cache()
    project.write("pyproject.toml", "")
    project.write(project.outside / "uv/uv.toml", overrides)
    project.setenv(XDG_CONFIG_HOME=project.outside)
    assert project.gate(*flags, separately=True).refused("installed version 1.21.0", "override-dependencies")


def test_under_tox_the_job_is_still_in_ci_and_has_its_base(project):
    project.commit()
    project.write("model.onnx", graphs.layers(2))
    project.write(
        "tox.ini",
        f"""
        [testenv]
        skip_install = true
        allowlist_externals = *
        commands = {sys.executable} -m pytest --ort-model=model.onnx --ort-threads=1 --ort-max-time=0.01
        """,
    )
    project.setenv(TF_BUILD="True", SYSTEM_PULLREQUEST_TARGETBRANCH="refs/heads/main")
    done = subprocess.run([sys.executable, "-m", "tox", "-e", "py"], capture_output=True, text=True, timeout=280)
    assert done.returncode == 1 and "1 new, against main" in done.stdout and not project.baseline_path().exists()


def test_coverage_does_not_trace_the_code_that_is_timed(project):
    code = "import sys\ndef work():\n    assert sys.gettrace() is None\n    return 42"
    code_projects.start_on_the_real_clock(project, code=code)
    project.write(".coveragerc", "[run]\npatch = subprocess\ncore = ctrace")
    project.load_plugins("pytest_cov")
    assert project.pytest("--cov=.", code_projects.QUICKLY, separately=True).outcome == (0, "new", "none")


def test_one_bad_gateway_of_the_hub_is_waited_out_and_external_data_loads_from_its_cache(project):
    """Each file of a snapshot is a link into a folder of its own, as the hub's client keeps large files."""
    commit, statuses = "a" * 40, [502]
    graphs.save_external(graphs.layers(2), project.outside / "made/model.onnx")
    repository = project.outside / "hub/models--team--model"
    (repository / "snapshots" / commit).mkdir(parents=True)
    for number, file in enumerate((project.outside / "made").iterdir()):
        blob = project.write(repository / f"blobs/{number:02}/{number}", file.read_bytes())
        (repository / "snapshots" / commit / file.name).symlink_to(blob)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(statuses.pop() if statuses else 200)
            for name, value in {"X-Repo-Commit": commit, "ETag": '"0"', "Content-Length": "1"}.items():
                self.send_header(name, value)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        project.setenv(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", no_proxy="127.0.0.1")
        project.setenv(HF_HUB_CACHE=project.outside / "hub")
        flags = "--ort-model=hf://team/model/model.onnx", "--ort-threads=1", "--ort-max-time=0.01"
        ran = project.pytest(*flags, separately=True)
        server.shutdown()
    assert ran.outcome == (0, "new", "none") and not statuses, ran.text
