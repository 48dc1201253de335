from importlib import metadata
from pathlib import Path

from durabench.system.linux.mount_table import Mount
from durabench.system.machine import (
    available_memory_bytes,
    cgroup_limits,
    cgroup_quotas,
    cgroup_throttled_s,
    describe_machine,
)


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / f"memory.{name}").write_text(f"{text}\n")


def test_machine_names_its_libraries():
    machine = describe_machine(["pytest", "a library that is not installed"])
    names = {"python", "durabench", "torch", "numpy", "safetensors", "pytest"}
    assert machine.libraries.keys() == names
    assert machine.libraries["torch"] == metadata.version("torch")
    assert 0 < available_memory_bytes() <= machine.memory_bytes


def test_version_2_counts_ancestors_and_frees_cache_but_not_tmpfs(tmp_path):
    stat = "file 500\nshmem 200\nactive_file 100\ninactive_file 200"
    write(tmp_path / "job", max=1000, high="max", current=900, stat=stat)
    write(tmp_path / "job/step", max="max", high=5000, current=10)
    mounts = [Mount(tmp_path, "cgroup2", "cgroup2", ("rw",))]
    assert sorted(cgroup_limits("0::/job/step", mounts)) == [(1000, 600), (5000, 10)]
    assert list(cgroup_limits("0::/other", mounts)) == []


def test_version_1_in_a_container_that_sees_its_own_branch(tmp_path):
    stat = "inactive_file 1\ntotal_inactive_file 300"
    write(tmp_path / "memory", limit_in_bytes=1000, usage_in_bytes=700, stat=stat)
    write(tmp_path / "cpu", limit_in_bytes=1, usage_in_bytes=1)
    mounts = [
        Mount(tmp_path / name, "cgroup", "cgroup", ("rw", name), root=Path("/docker/abc"))
        for name in ("cpu", "memory")
    ]
    membership = "4:memory:/docker/abc\n1:cpu:/docker/abc\n0::/"
    assert list(cgroup_limits(membership, mounts)) == [(1000, 400)]


def test_processor_quotas_are_read_in_both_versions(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/cpu.max").write_text("250000 100000\n")
    (tmp_path / "job/step/cpu.max").write_text("max 100000\n")
    version_2 = [Mount(tmp_path, "cgroup2", "cgroup2", ("rw",))]
    assert list(cgroup_quotas("0::/job/step", version_2)) == [2.5]
    version_1 = [Mount(tmp_path, "cgroup", "cgroup", ("rw", "cpu", "cpuacct"))]
    (tmp_path / "cpu.cfs_period_us").write_text("100000\n")
    for quota_us, cores in ((-1, []), (50000, [0.5])):
        (tmp_path / "cpu.cfs_quota_us").write_text(f"{quota_us}\n")
        assert list(cgroup_quotas("1:cpu,cpuacct:/", version_1)) == cores


def test_throttled_time_is_read_in_both_versions(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/cpu.stat").write_text("usage_usec 9\nthrottled_usec 2000000\n")
    (tmp_path / "job/step/cpu.stat").write_text("nr_throttled 7\nthrottled_usec 500000\n")
    version_2 = [Mount(tmp_path, "cgroup2", "cgroup2", ("rw",))]
    assert cgroup_throttled_s("0::/job/step", version_2) == 2.5
    assert cgroup_throttled_s("0::/other", version_2) == 0
    (tmp_path / "cpu.stat").write_text("throttled_time 3000000000\n")
    version_1 = [Mount(tmp_path, "cgroup", "cgroup", ("rw", "cpu", "cpuacct"))]
    assert cgroup_throttled_s("4:memory:/job\n1:cpu,cpuacct:/", version_1) == 3
