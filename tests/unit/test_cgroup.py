import os

import pytest

from stampbus._internal import cgroup

MOUNTS = {
    1: "1 0 0:1 {root} {directory} rw shared:1 - cgroup cgroup rw,cpu,cpuacct,memory",
    2: "1 0 0:1 / / rw - ext4 /dev/vda rw\n2 0 0:2 {root} {directory} rw - cgroup2 cgroup2 rw",
}
MEMBERSHIPS = {1: "3:cpu,cpuacct,memory:/pod/container\n0::/", 2: "0::/pod/container"}


@pytest.fixture
def create_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroup, "PROC_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))

    def create(version, files, root="/"):
        (tmp_path / "cgroup").write_text(MEMBERSHIPS[version])
        (tmp_path / "mountinfo").write_text(MOUNTS[version].format(root=root, directory=tmp_path))
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return create


@pytest.mark.parametrize(
    ("version", "root", "files", "expected"),
    [
        (2, "/", {"pod/container/cpu.max": "250000 100000"}, 3),
        (2, "/", {"pod/container/cpu.max": "max 100000", "pod/cpu.max": "200000 100000"}, 2),
        (2, "/", {"pod/container/cpu.max": "10000 100000"}, 1),
        (2, "/", {"pod/container/cpu.max": "6400000 100000"}, 8),
        (2, "/other", {"cpu.max": "100000 100000"}, 8),
        (1, "/pod/container", {"cpu.cfs_quota_us": 200000, "cpu.cfs_period_us": 100000}, 2),
        (1, "/pod/container", {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_cpu_count_is_lowest_of_quotas_and_affinity(create_cgroups, version, root, files, expected):
    create_cgroups(version, files, root)
    assert cgroup.count_usable_cpus() == expected


def test_no_limits_without_proc_filesystem(create_cgroups):
    assert (cgroup.count_usable_cpus(), cgroup.find_memory_cgroup()) == (8, None)


@pytest.mark.parametrize(
    ("version", "files"),
    [
        (
            2,
            {
                "pod/container/memory.max": "max",
                "pod/memory.max": 1000,
                "pod/memory.current": 900,
                "pod/memory.stat": "anon 550\nactive_file 100\ninactive_file 200",
                "pod/memory.events": "oom 5\noom_kill 3",
            },
        ),
        (
            1,
            {
                "pod/memory.limit_in_bytes": 2000,
                "pod/container/memory.limit_in_bytes": 1000,
                "pod/container/memory.usage_in_bytes": 900,
                "pod/container/memory.stat": "active_file 1\ntotal_active_file 100\ntotal_inactive_file 200",
                "pod/container/memory.oom_control": "under_oom 0\noom_kill 3",
            },
        ),
    ],
)
def test_memory_usage_excludes_page_cache_of_most_limited_cgroup(create_cgroups, version, files):
    create_cgroups(version, files)
    memory = cgroup.find_memory_cgroup()
    assert (memory.limit_bytes, memory.read_usage(), memory.read_oom_kill_count()) == (1000, 600, 3)


def test_v1_maximum_value_means_no_memory_limit(create_cgroups):
    create_cgroups(1, {"memory.limit_in_bytes": 9223372036854771712})
    assert cgroup.find_memory_cgroup() is None
