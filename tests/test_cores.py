"""The account of a machine's cores, and pinning.

The first five machines have the values of sysfs trees that the hwloc project recorded on real ones, and keeps in
tests/hwloc/linux under the names given here. The RK3588's are worked out from its device tree's capacity-dmips-mhz
(530 and 1024) and its nominal clocks. The cgroup files follow the kernel's documentation.
"""

import os
import threading

import pytest

from tmac_codegen import TmacError
from tmac_codegen.devices.pinning import pin_threads, while_pinned
from tmac_codegen.runtime import cores, cpu
from tmac_codegen.runtime.cores import numbers_in

CPUS = "/sys/devices/system/cpu"


def tree(online, nodes, kilobytes, caches, capacities=None, clocks=None, pairs=""):
    """Each of `caches` lists the cores that share a last cache. The cores in `pairs` are siblings, two by two."""
    files = {f"{CPUS}/online": online, "/sys/devices/system/node/online": ",".join(map(str, nodes))}
    files |= {f"/sys/devices/system/node/node{node}/cpulist": listed for node, listed in nodes.items()}
    for core in numbers_in(online):
        siblings = f"{core & ~1}-{core | 1}" if core in numbers_in(pairs) else core
        files[f"{CPUS}/cpu{core}/topology/thread_siblings_list"] = siblings
        files[f"{CPUS}/cpu{core}/cache/index0/size"] = "32K"
    for name, values in (
        ("cpu_capacity", capacities or {}),
        ("cpufreq/cpuinfo_max_freq", clocks or {}),
        ("cache/index3/shared_cpu_list", {listed: listed for listed in caches}),
        ("cache/index3/size", {listed: f"{size}K" for listed, size in zip(caches, kilobytes, strict=True)}),
    ):
        files |= {f"{CPUS}/cpu{core}/{name}": value for listed, value in values.items() for core in numbers_in(listed)}
    return files


def evenly(count, each):
    return [f"{first}-{first + each - 1}" for first in range(0, count, each)]


ODD, EVEN = (",".join(map(str, range(first, 24, 2))) for first in (1, 0))
MACHINES = {
    # Core i7-1370P
    "20em64t-hybrid-1p6c2t+2ca4co1t": tree(
        "0-19",
        {0: "0-19"},
        [24576],
        ["0-19"],
        clocks={"0-3,6-7,10-11": 5000000, "4-5,8-9": 5200000, "12-19": 3900000},
        pairs="0-11",
    ),
    "nvidia-dgx-gb10": tree(
        "0-19",
        {0: "0-19"},
        [8192, 16384],
        evenly(20, 10),
        {"0-4": 718, "5-9": 997, "10-14": 731, "15-18": 1017, "19": 1024},
        {"0-4,10-14": 2808000, "5-9,15-19": 3900000},
    ),
    "128arm-2pa2n8cluster4co": tree(
        "0-127", dict(enumerate(evenly(128, 32))), [32768] * 4, evenly(128, 32), {"0-127": 1024}
    ),
    # Xeon E5-2680 v3
    "offline-cpu0-node0": tree("4-20", {1: ODD}, [30720] * 2, [EVEN, ODD]),
    "2arm-2c": tree("0-1", {}, [], [], clocks={"0": 800000}),
    "rk3588": tree("0-7", {}, [3072], ["0-7"], {"0-3": 397, "4-7": 1024}, {"0-3": 1800000, "4-7": 2400000}),
}
HYBRID, _, SERVER, *_ = MACHINES.values()


def reader(files):
    return lambda path: f"{files[path]}\n" if path in files else ""


@pytest.mark.parametrize(
    ("name", "allowed", "order", "default", "megabytes"),
    [
        ("20em64t-hybrid-1p6c2t+2ca4co1t", "0-19", "4,8,0,2,6,10,12-19,5,9,1,3,7,11", 6, 24),
        ("20em64t-hybrid-1p6c2t+2ca4co1t", "1-3,12", "1,2,12,3", 2, 24),
        ("20em64t-hybrid-1p6c2t+2ca4co1t", "12-19", "12-19", 8, 24),
        ("nvidia-dgx-gb10", "0-19", "19,15-18,5-9,10-14,0-4", 20, 24),
        ("128arm-2pa2n8cluster4co", "0-127", "0-127", 128, 128),
        ("128arm-2pa2n8cluster4co", "30-33", "30-33", 4, 64),
        ("offline-cpu0-node0", "0-23", "4,6,8,10,12,14,16,18,20,5,7,9,11,13,15,17,19", 17, 60),
        ("2arm-2c", "0-1", "0-1", 2, 0),
        ("rk3588", "0-7", "4-7,0-3", 4, 3),
        ("rk3588", "0-3", "0-3", 4, 3),
    ],
)
def test_threads_take_the_fast_physical_cores_first(name, allowed, order, default, megabytes):
    read = reader(MACHINES[name] | {"/proc/self/status": f"Cpus_allowed:\tff\nCpus_allowed_list:\t{allowed}\nA:\t9"})
    found = cores.linux_cores(read, cores.allowed_cpus(read))
    assert (list(found.order), found.default_threads) == (numbers_in(order), default)
    assert cores.last_cache_bytes(read, found.order) >> 20 == megabytes


def test_efficiency_cores_are_known_without_smt_where_the_kernel_lists_them():
    files = {path: text for path, text in HYBRID.items() if "siblings" not in path}
    assert cores.linux_cores(reader(files | {"/sys/devices/cpu_atom/cpus": "12-19"}), range(20)).fast == 12


@pytest.mark.parametrize(
    ("levels", "fast"),
    [
        ([("Performance", 8), ("Efficiency", 2)], 8),
        ([("Super", 6), ("Performance", 12)], 18),
        ([("Super", 2), ("Performance", 4), ("Efficiency", 6)], 6),
        ([("Standard", 3)], 3),
    ],
)
def test_a_mac_uses_all_but_its_efficiency_cores(levels, fast):
    lines = [f"hw.nperflevels: {len(levels)}", f"hw.physicalcpu: {sum(count for _, count in levels)}"]
    for level, (name, count) in enumerate(levels):
        lines += [f"hw.perflevel{level}.physicalcpu: {count}", f"hw.perflevel{level}.name: {name}"]
    assert cores.macos_fast_cores("\n".join(lines)) == fast


def version_1(folder, quota):
    return {f"cpu{folder}/cpu.cfs_quota_us": quota, f"cpu{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "limits", "default", "usable"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2, 2),
        ("0::/", {"cpu.max": "max 100000"}, 128, 128),
        ("0::/", {"cpu.max": "50000 100000"}, 1, 1),
        ("0::/pod/app", {"pod/app/cpu.max": "800000 100000", "pod/cpu.max": "350000 100000"}, 3, 4),
        ("7:cpu,cpuacct:/docker/1f\n2:cpuset:/\n0::/", version_1("", 200000), 2, 2),
        ("7:cpu,cpuacct:/user.slice", version_1("", -1) | version_1("/user.slice", 600000), 6, 6),
        ("7:cpu:/\n2:cpuset:/other", version_1("", -1) | version_1("/other", 100000), 128, 128),
    ],
)
def test_a_quota_limits_the_threads(groups, limits, default, usable):
    files = SERVER | {"/proc/self/cgroup": groups} | {f"/sys/fs/cgroup/{path}": text for path, text in limits.items()}
    found = cores.linux_cores(reader(files), range(128))
    assert (found.default_threads, found.usable) == (default, usable)


def test_a_system_that_hides_everything_has_equal_cores():
    assert cores.linux_cores(reader({}), [3, 1]) == cores.Cores((1, 3), 2)


@pytest.fixture
def pin():
    before = os.sched_getaffinity(0)
    yield lambda wanted: pin_threads([threading.get_native_id()], wanted)
    os.sched_setaffinity(0, before)


@pytest.mark.skipif(len(cpu.cores().order) < 2, reason="needs two cores")
def test_a_time_counts_only_if_its_thread_stayed_where_it_was_pinned(pin):
    first, second, *_ = cpu.cores().order
    moves = [first, second]

    def measure():
        assert cpu.cores().order == (first,)
        os.sched_setaffinity(0, {moves[-1]})
        return moves.pop()

    assert while_pinned(pin, [first], measure) == first
    moves += [second] * 9
    with pytest.raises(TmacError, match=f"on core {first},"):
        while_pinned(pin, [first], measure)
    with pytest.raises(TmacError, match=f"on core {second},"):  # there is no second thread
        while_pinned(pin, [first, second], pytest.fail)
