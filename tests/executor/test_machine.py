import os

import pytest

from treadle.executor import machine
from treadle.system import linux


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A machine of 64 CPUs, whose files the test supplies."""
    monkeypatch.setattr(linux, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    return write


def test_hyperthreads_count_once(host):
    host(
        {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 32},{n % 32 + 32}\n" for n in range(64)}
    )
    assert machine.usable_cores() == 32


@pytest.mark.parametrize(("quota", "cores"), [("150000 100000", 1), ("20000 100000", 1), ("max 100000", 64)])
def test_a_quota_on_any_ancestor_is_rounded_down(host, quota, cores):
    host({"proc/self/cgroup": "0::/pod/app\n", "sys/fs/cgroup/pod/cpu.max": quota})
    assert machine.usable_cores() == cores


def test_limits_of_both_cgroup_versions(host):
    host({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "5000\n"})
    assert machine.usable_memory() == 5000
    host(
        {
            "proc/self/cgroup": "4:cpu,cpuacct:/docker/a\n3:memory:/docker/a\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "350000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "7000",
        }
    )
    assert (machine.usable_cores(), machine.usable_memory()) == (3, 7000)
