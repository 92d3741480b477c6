"""pytest-xdist: local workers, and real socket workers in folders of their own."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest

from tests import graphs

SAFE = ("--max-worker-restart=0", "--ort-max-time=0.01")
SERVER = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver
listening = socketserver.bind_and_listen("127.0.0.1:0", get_execmodel("main_thread_only"))
print(listening.getsockname()[1], flush=True)
socketserver.execmodel = get_execmodel("main_thread_only")
socketserver.startserver(listening, loop=False)
"""


def test_local_workers_measure_and_the_controller_writes(project):
    project.write("model.onnx", graphs.layers(1))
    project.tests("""
        @pytest.mark.ort_model("model.onnx")
        @pytest.mark.ort_threads(1)
        @pytest.mark.ort_env(A=["1", "2", "3"])
        def test_it(ortperf): ortperf()
    """)
    flags = "--benchmark-json=b.json", "--benchmark-sort=name"
    ran = project.pytest("-n2", SAFE[0], *flags, separately=True, report=False)
    assert ran.code == 0 and "3 new. Updated 3 baselines" in ran.text and "benchmark: 3 tests" in ran.text
    project.write("model.onnx", graphs.layers(30))
    ran = project.pytest("-n2", SAFE[0], separately=True)
    assert (ran.code, {(case["verdict"], case["method"]) for case in ran.cases.values()}) == (
        1,
        {("regressed", "replay")},
    )


def test_what_a_worker_refuses_is_one_usage_error(project):
    project.tests('@pytest.mark.ort_eps("cuad")\ndef test_it(ortperf): ...')
    ran = project.pytest("-n2", SAFE[0], separately=True, report=False)
    assert ran.refused("Did you mean 'cuda'?") and ran.text.count("cuad") == 1


@contextlib.contextmanager
def fleet(project, folders):
    """Each machine has its own checkout, without baselines, and its own cache. The second has one core."""
    with contextlib.ExitStack() as stack:
        specs = []
        for index, folder in enumerate(folders):
            shutil.copytree(project.root, folder, ignore=shutil.ignore_patterns("baselines"), dirs_exist_ok=True)
            cores = sorted(os.sched_getaffinity(0))[: 1 if index else None]
            server = stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-c", SERVER],
                    cwd=folder,
                    env=os.environ | {"ORTPERF_CACHE": f"{folder}-cache", "PYTHONPATH": ""},
                    stdout=subprocess.PIPE,
                    text=True,
                    preexec_fn=lambda cores=cores: os.sched_setaffinity(0, cores),
                )
            )
            stack.callback(server.kill)
            specs += ["--tx", f"socket=127.0.0.1:{server.stdout.readline().strip()}//chdir={folder}"]
        yield [*specs, "--dist=each", SAFE[0]]


@pytest.mark.extended
def test_baselines_go_out_to_remote_workers_and_results_come_back(project):
    folders = [project.outside / name for name in ("one", "two")]
    project.write("model.onnx", graphs.layers(1))
    with fleet(project, folders) as flags:
        ran = project.pytest("--ort-model", "model.onnx", "--ort-threads=1", *flags, SAFE[1], separately=True)
    assert ran.code == 0, ran.text
    assert {entry["class"]["cores"] for entry in project.record()["machines"]} == {1, len(os.sched_getaffinity(0))}
    project.write("model.onnx", graphs.layers(30))
    with fleet(project, folders) as flags:
        ran = project.gate(*flags, separately=True)
    assert sorted((case["worker"], case["verdict"], case["method"]) for case in ran.report["cases"]) == [
        (worker, "regressed", "replay") for worker in ("gw0", "gw1")
    ]
    assert not any((folder / "baselines").exists() for folder in folders)
