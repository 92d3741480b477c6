"""Choosing cores. The layouts are written as Linux numbers these processors, and weren't read from real ones."""

import pytest

from pytest_ortperf.system import host, leases
from pytest_ortperf.system.leases import Leases


def layout(siblings, nodes=(), capacity=(), atom=None):
    files = {
        f"system/cpu/cpu{number}/topology/thread_siblings_list": ",".join(map(str, group))
        for group in siblings
        for number in group
    }
    files |= {f"system/node/node{index}/cpulist": listed for index, listed in enumerate(nodes)}
    files |= {f"system/cpu/cpu{number}/cpu_capacity": str(speed) for number, speed in enumerate(capacity)}
    if atom:
        files["cpu_atom/cpus"] = atom
    return files


def alone(numbers):
    return [(number,) for number in numbers]


LAYOUTS = {
    "a cloud's four": layout([(0, 1), (2, 3)]),
    "Core i9-12900K": layout([(number, number + 1) for number in range(0, 16, 2)] + alone(range(16, 24)), atom="16-23"),
    "two Xeons, numbered in turn": layout(
        [(number, number + 8) for number in range(8)], ["0,2,4,6,8,10,12,14", "1,3,5,7,9,11,13,15"]
    ),
    "two EPYCs": layout([(number, number + 128) for number in range(128)], ["0-63,128-191", "64-127,192-255"]),
    "RK3588": layout(alone(range(8)), capacity=[414] * 4 + [1002, 1002, 1024, 1024]),
    "nothing known": {},
}


def cores_of(project, name, allowed):
    for path, text in LAYOUTS[name].items():
        project.write(f"sys/devices/{path}", text + "\n")
    return leases.read_cores(allowed, project.root)


@pytest.mark.parametrize(
    ("name", "allowed", "count", "pools"),
    [
        ("a cloud's four", range(4), 2, [[0, 2]]),
        ("a cloud's four", range(4), 3, [[0, 2, 1]]),
        ("a cloud's four", [1, 2, 3], 1, [[1, 2]]),
        ("Core i9-12900K", range(24), 1, [list(range(0, 16, 2))]),
        ("Core i9-12900K", range(24), 10, [[*range(0, 16, 2), 16, 17]]),
        ("Core i9-12900K", range(16, 24), 2, [list(range(16, 24))]),
        ("two Xeons, numbered in turn", range(16), 2, [[0, 2, 4, 6], [1, 3, 5, 7]]),
        ("two Xeons, numbered in turn", range(16), 5, [[0, 2, 4, 6, 1]]),
        ("two EPYCs", range(60, 72), 6, [list(range(64, 72))]),
        ("RK3588", range(8), 4, [[4, 5, 6, 7]]),
        ("nothing known", range(3), 2, [[0, 1, 2]]),
    ],
)
def test_cores_are_whole_alike_and_on_one_node_as_far_as_they_last(project, name, allowed, count, pools):
    assert leases.pools(cores_of(project, name, allowed), count) == pools


@pytest.fixture
def become(project, monkeypatch):
    def machine(name, allowed, quota=None):
        cores = cores_of(project, name, allowed)
        project.setenv(ORTPERF_LOCKS=project.outside / "locks")
        monkeypatch.setattr(host, "allowed_cores", lambda: list(allowed))
        monkeypatch.setattr(host, "usable_cores", lambda: quota or len(allowed))
        monkeypatch.setattr(leases, "cores_of", lambda numbers: cores)

    return machine


def test_a_second_lease_takes_another_node_and_never_a_mix(become):
    become("two Xeons, numbered in turn", range(16))
    with Leases().hold(3) as first, Leases().hold(3) as second:
        assert (set(first), set(second)) == ({0, 2, 4}, {1, 3, 5})


@pytest.mark.parametrize(("quota", "is_spread"), [(2, True), (None, False)])
def test_containers_under_a_quota_start_on_different_cores(become, quota, is_spread):
    become("two EPYCs", range(256), quota)
    used = set()
    for _ in range(20):
        with Leases().hold(2) as cores:
            used.update(cores)
    assert (len(used) > 8) == is_spread and max(used) < 128
