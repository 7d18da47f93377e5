import json
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from memguard.measure.counters import limits
from memguard.measure.counters.cgroup import find_groups
from memguard.measure.counters.limits import HostLimits
from memguard.measure.counters.process import OwnUse
from memguard.records import Limit
from memguard.records.units import MIB

V1_UNLIMITED = 9223372036854771712

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


class Host:
    """A machine with 10,000 bytes, 9,000 of them available, and cgroup files in a folder."""

    def __init__(self, folder):
        self.proc = folder
        self.top = folder / "sys fs"

    def join(self, *lines):
        (self.proc / "cgroup").write_text("".join(line + "\n" for line in lines))

    def mount(self, filesystem, root="/", at=""):
        folder = str(self.top / at).replace(" ", r"\040")
        with (self.proc / "mountinfo").open("a") as mountinfo:
            print(f"30 20 0:26 {root} {folder} rw shared:4 - {filesystem}", file=mountinfo)

    def v2(self, group, limit, usage, **stat):
        self._write(group, {"memory.max": limit, "memory.current": usage}, stat)

    def v1(self, group, limit, usage, **stat):
        self._write(group, {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": usage}, stat)

    def _write(self, group, files, stat):
        folder = self.top / group
        folder.mkdir(parents=True, exist_ok=True)
        files["memory.stat"] = "\n".join(f"{name} {value}" for name, value in stat.items())
        for name, content in files.items():
            (folder / name).write_text(f"{content}\n")


MACHINE = Limit("machine", total=10_000, used=1_000)


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "find_groups", lambda: find_groups(tmp_path))
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(total=10_000, available=9_000)
    )
    return Host(tmp_path)


@pytest.fixture
def v2_host(host):
    host.join("0::/pod/job")
    host.mount("ext4 /dev/vda rw", at="disk")
    host.mount("cgroup2 cgroup2 rw")
    return host


def tightest(memory_limit=None, anonymous_rss=0):
    return tightest_of(HostLimits(memory_limit), anonymous_rss)


def tightest_of(watched, *use):
    return limits.tightest(watched.read(OwnUse(*use)))


def test_without_cgroups_the_machine_is_the_limit(host):
    assert tightest() == MACHINE


def test_memory_limit_is_held_against_anonymous_rss(host):
    assert tightest(500, anonymous_rss=200) == Limit("memory_limit", 500, 200)


def test_a_real_limit_applies_when_it_is_tighter_than_memory_limit(host):
    assert tightest(50_000) == MACHINE


def test_the_page_cache_does_not_count_as_used(v2_host):
    v2_host.v2("pod/job", 1000, 990, anon=290, inactive_file=300, active_file=400)
    assert tightest() == Limit("cgroup", 1000, 290)


def test_an_unlimited_group_is_no_limit(v2_host):
    v2_host.v2("pod/job", "max", 9_999)
    assert tightest() == MACHINE


def test_a_larger_ancestor_with_less_headroom_is_the_tightest(v2_host):
    v2_host.v2("pod/job", 1000, 100)
    v2_host.v2("pod", 4000, 3900)
    assert tightest() == Limit("cgroup", 4000, 3900)


def test_a_resized_group_is_followed(v2_host):
    v2_host.v2("pod/job", "max", 100)
    watched = HostLimits(None)
    v2_host.v2("pod/job", 700, 200)
    assert tightest_of(watched, 0) == Limit("cgroup", 700, 200)


def test_a_group_that_can_no_longer_be_read_is_skipped(v2_host):
    v2_host.v2("pod/job", 1000, 100)
    watched = HostLimits(None)
    (v2_host.top / "pod/job/memory.current").unlink()
    assert tightest_of(watched, 0) == MACHINE


def test_a_container_sees_its_own_group_as_the_root(host):
    host.join("0::/")
    host.mount("cgroup2 cgroup rw")
    host.v2("", 1000, 100)
    assert tightest() == Limit("cgroup", 1000, 100)


def test_a_group_outside_the_mount_borrows_no_other_limit(host):
    host.join("0::/../other")
    host.mount("cgroup2 cgroup rw")
    host.v2("", 1000, 100)
    assert tightest() == MACHINE


def test_a_hybrid_host_is_read_through_v1(host):
    host.join("5:cpu,cpuacct:/other", "4:memory:/slurm/job:7", "0::/")
    host.mount("cgroup2 cgroup2 rw", at="unified")
    host.mount("cgroup cgroup rw,cpu,cpuacct", at="cpu")
    host.mount("cgroup cgroup rw,memory", at="memory")
    host.v1("memory", V1_UNLIMITED, 9_999)
    host.v1("memory/slurm/job:7", 1000, 900, inactive_file=1, total_inactive_file=600)
    assert tightest() == Limit("cgroup", 1000, 300)


def test_v1_reports_an_ancestor_that_the_mount_hides(host):
    host.join("4:memory:/docker/abc")
    host.mount("cgroup cgroup rw,memory", root="/docker/abc")
    host.v1("", V1_UNLIMITED, 100, hierarchical_memory_limit=2000)
    assert tightest() == Limit("cgroup", 2000, 100)


@pytest.mark.parametrize("line", ["", "nonsense", "3:cpu:/"])
def test_an_unfamiliar_membership_file_is_no_limit(v2_host, line):
    v2_host.join(line)
    assert tightest() == MACHINE


def test_this_machine_has_a_limit_with_room_left():
    limit = tightest()
    assert 0 < limit.used < limit.total


def run_child(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


RLIMITED = """
import json, mmap, resource, sys, psutil
from memguard.measure.counters.limits import HostLimits, tightest
from memguard.measure.counters.process import own_use

watched = HostLimits(None)
which = getattr(resource, sys.argv[1])
used = getattr(psutil.Process().memory_info(), sys.argv[2])
resource.setrlimit(which, (used + (64 << 20), resource.getrlimit(which)[1]))
limit = tightest(watched.read(own_use(psutil.Process())))

def fits(size):
    try:
        mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE).close()
    except OSError:
        return False
    return True

margin = 2 << 20
fitting = [fits(limit.headroom - margin), fits(limit.headroom + margin)]
print(json.dumps([limit.source, limit.headroom, fitting]))
"""


@linux_only
@pytest.mark.parametrize(("rlimit", "counter"), [("RLIMIT_DATA", "data"), ("RLIMIT_AS", "vms")])
def test_an_rlimit_set_mid_run_has_the_headroom_that_the_kernel_grants(rlimit, counter):
    source, headroom, fitting = run_child(RLIMITED, rlimit, counter)
    assert source == "rlimit"
    assert headroom == pytest.approx(64 * MIB, abs=2 * MIB)
    assert fitting == [True, False]


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_other_platforms_need_no_resource_module(host, monkeypatch, platform):
    monkeypatch.setattr(limits, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setitem(sys.modules, "resource", None)
    assert tightest() == MACHINE


@pytest.mark.parametrize(("most", "high"), [("max", 1000), (2000, 1000), (1000, "max")])
def test_the_level_at_which_a_group_is_throttled_is_a_limit(v2_host, most, high):
    v2_host.v2("pod/job", most, 100)
    (v2_host.top / "pod/job/memory.high").write_text(f"{high}\n")
    assert tightest() == Limit("cgroup", 1000, 100)


@linux_only
def test_shared_memory_is_followed_but_is_no_limit_on_the_rest(host, monkeypatch):
    monkeypatch.setattr(limits.shutil, "disk_usage", lambda path: (64, 60, 4))
    gauges = HostLimits(None).read(OwnUse(0))
    assert Limit("/dev/shm", 64, 60) in [gauge.limit for gauge in gauges]
    assert limits.tightest(gauges) == MACHINE
