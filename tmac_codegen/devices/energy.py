"""Counters of energy that Linux lets this user read: the processor's own, or else a discharging battery's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

# From patterns of paths, to the text of each file that it can read.
Reader = Callable[[Sequence[str]], Mapping[str, str]]

CLASSES = "/sys/class"


@dataclass(frozen=True)
class Counter:
    source: str  # as a report would put it
    seconds: float  # that it must be watched for, to move by many of its steps
    joules: Callable[[], Mapping[str, float]]  # used so far by each of its parts, from any origin
    wraps_at: Mapping[str, float]

    def since(self, before: Mapping[str, float]) -> float | None:
        """None if it stood still, or if a part has gone, as a battery does when it is plugged in."""
        if (now := self.joules()).keys() != before.keys():
            return None
        used = sum(
            now[part] - start + self.wraps_at.get(part, 0) * (now[part] < start) for part, start in before.items()
        )
        return used if used > 0 else None


def find_counter(read: Reader) -> Counter | None:
    def folders(pattern: str, *names: str) -> dict[str, dict[str, str]]:
        found: dict[str, dict[str, str]] = {}
        for path, text in read([f"{CLASSES}/{pattern}/{name}" for name in names]).items():
            found.setdefault(PurePosixPath(path).parent.name, {})[PurePosixPath(path).name] = text.strip()
        return found

    def packages(figure: str = "energy_uj") -> dict[str, float]:
        """AMD's are listed under Intel's name too. The other zones are parts of a package, or contain it."""
        zones = folders("powercap/intel-rapl:*", "name", figure)
        return {
            zone: int(own[figure]) / 1e6
            for zone, own in zones.items()
            if own.get("name", "").startswith("package") and figure in own
        }

    def batteries() -> dict[str, dict[str, str]]:
        names = "type", "status", "scope", "energy_now", "charge_counter", "voltage_now"
        return {
            name: own
            for name, own in folders("power_supply/*", *names).items()
            if (own.get("type"), own.get("status")) == ("Battery", "Discharging") and own.get("scope") != "Device"
        }

    if packages():
        return Counter("the processor's packages, by RAPL", 5, packages, packages("max_energy_range_uj"))
    for name, first in batteries().items():
        # The gauge is in microwatt-hours, or in microampere-hours at the microvolts that it has now.
        gauge = "energy_now" if "energy_now" in first else "charge_counter"
        volts = 1 if gauge == "energy_now" else int(first.get("voltage_now", 0)) / 1e6
        if gauge in first and volts:

            def drained(name: str = name, gauge: str = gauge, step: float = volts * 3600 / 1e6) -> dict[str, float]:
                return {name: -step * int(own[gauge])} if gauge in (own := batteries().get(name, {})) else {}

            return Counter("the whole device's, by its battery's gauge", 60, drained, {})
    return None
