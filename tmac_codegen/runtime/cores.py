"""Which cores a process may use, and which it should: one account for this machine and for devices."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import TypeAlias

Read: TypeAlias = Callable[[str], str]  # a file's text, or "" if it can't be read

_CPUS, _NODES = "/sys/devices/system/cpu", "/sys/devices/system/node"
_MOST_CACHES = 6  # of one core


@dataclass(frozen=True)
class Cores:
    order: tuple[int, ...]  # the system's numbers for all that the process may use, in the order that threads take them
    fast: int  # how many of the first are physical cores at least half as fast as the fastest
    quota: float = math.inf  # a container's share of time, in cores

    @property
    def usable(self) -> int:
        return math.ceil(min(len(self.order), self.quota))

    @property
    def default_threads(self) -> int:
        """Waiting threads spin, so a thread more than the quota would get them all throttled."""
        return max(1, math.floor(min(self.fast, self.quota)))


def linux_cores(read: Read, allowed: Collection[int]) -> Cores:
    """Fast cores come first, a NUMA node at a time. Then come the slow ones, and last the SMT siblings of either."""
    online = numbers_in(read(f"{_CPUS}/online"))
    cpus = sorted(set(allowed).intersection(online) or allowed)
    siblings = {cpu: numbers_in(read(f"{_CPUS}/cpu{cpu}/topology/thread_siblings_list")) for cpu in cpus}
    speeds = _speeds(read, siblings)
    nodes = numbers_in(read(f"{_NODES}/online"))
    node_of = {cpu: node for node in nodes for cpu in numbers_in(read(f"{_NODES}/node{node}/cpulist"))}
    second = {cpu for cpu in cpus if any(other < cpu and other in siblings for other in siblings[cpu])}
    fastest = max(speeds.values())
    slow = {cpu for cpu in cpus if 2 * speeds[cpu] < fastest}
    order = sorted(cpus, key=lambda cpu: (cpu in second, cpu in slow, node_of.get(cpu, 0), -speeds[cpu]))
    return Cores(tuple(order), len(set(cpus) - second - slow), min(_quotas(read), default=math.inf))


def macos_fast_cores(listing: str) -> int:
    """All but the efficiency cores that `sysctl hw` lists. An M5 Pro has two levels of cores, and both are fast."""
    facts = dict(re.findall(r"^hw\.(\S+): (.*)", listing, re.MULTILINE))
    lower = (f"perflevel{level}" for level in range(1, int(facts.get("nperflevels", 1))))
    slow = (level for level in lower if facts.get(f"{level}.name", "Efficiency") == "Efficiency")
    return int(facts["physicalcpu"]) - sum(int(facts[f"{level}.physicalcpu"]) for level in slow)


def allowed_cpus(read: Read) -> list[int]:
    """The affinity of the process that does the reading, which its cpuset also limits."""
    return numbers_in("".join(re.findall(r"^Cpus_allowed_list:(.*)", read("/proc/self/status"), re.MULTILINE)))


def last_cache_bytes(read: Read, cpus: Collection[int]) -> int:
    """All the last-level caches that these cores reach, added up. It is 0 where the system hides their sizes."""
    total, counted = 0, set[int]()
    for cpu in cpus:
        if cpu not in counted:
            folders = (f"{_CPUS}/cpu{cpu}/cache/index{index}" for index in range(_MOST_CACHES))
            kilobytes, largest = max((_number(read(f"{folder}/size")), folder) for folder in folders)
            total += kilobytes << 10
            counted.update(numbers_in(read(f"{largest}/shared_cpu_list")))
    return total


def numbers_in(text: str) -> list[int]:
    """From a list such as 0-3,8."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return [number for first, last in ranges for number in range(int(first), int(last or first) + 1)]


def _speeds(read: Read, siblings: dict[int, list[int]]) -> dict[int, float]:
    """The scheduler's capacities if they tell cores apart, or else the clocks. A core with neither counts as fast."""
    speeds = {cpu: _number(read(f"{_CPUS}/cpu{cpu}/cpu_capacity")) for cpu in siblings}
    if len(set(speeds.values())) == 1:
        speeds = {cpu: _number(read(f"{_CPUS}/cpu{cpu}/cpufreq/cpuinfo_max_freq")) for cpu in siblings}
    top = max(speeds.values()) or 1
    shares = {cpu: (speed or top) / top for cpu, speed in speeds.items()}
    # Intel's E cores have narrower vector units than its P cores, which neither figure shows. Where the kernel doesn't
    # list them, they are those with a much lower clock and no sibling, beside cores that have one.
    narrow = numbers_in(read("/sys/devices/cpu_atom/cpus"))
    if not narrow and any(len(each) > 1 for each in siblings.values()):
        narrow = [cpu for cpu, share in shares.items() if len(siblings[cpu]) == 1 and share < 0.9]
    return {cpu: share / 2 if cpu in narrow else share for cpu, share in shares.items()}


def _quotas(read: Read) -> Iterator[float]:
    """Those of the process's cgroup and of all above it. A container may see its own as the root."""
    for controllers, path in re.findall(r"^\d+:([^:\n]*):(/.*)", read("/proc/self/cgroup"), re.MULTILINE):
        for group in (PurePosixPath(path), *PurePosixPath(path).parents):
            folder = str(group).rstrip("/")
            if not controllers:
                limit = read(f"/sys/fs/cgroup{folder}/cpu.max").split()
            elif "cpu" in controllers.split(","):
                limit = [read(f"/sys/fs/cgroup/cpu{folder}/cpu.cfs_{name}_us") for name in ("quota", "period")]
            else:
                continue
            if len(limit) == 2 and all(map(_number, limit)):
                yield _number(limit[0]) / _number(limit[1])


def _number(text: str) -> int:
    """What it starts with, or else 0, as for "max" and -1."""
    found = re.match(r"\d+", text)
    return int(found[0]) if found else 0
