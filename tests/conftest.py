"""Keeps a test run apart from the user's cache and records, and makes it repeatable."""

import contextlib
import gc
import os
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

import pytest
from hypothesis import HealthCheck, settings

from tmac_codegen import TmacError
from tmac_codegen.planning.registry import find_schedule

collect_ignore = ["pytorch"]  # scripts/test-torch runs those
_LONGEST = "test_devices", "test_docs", "test_tuner"

# Set on import, so that it holds while tests are collected, and in every process that they start.
_home = tempfile.TemporaryDirectory(prefix="tmac-home-", ignore_cleanup_errors=True)
if "PYTEST_XDIST_WORKER" not in os.environ:  # workers share their controller's, and so its cache
    # Runs that are parts of one suite can share a home, and so their kernels.
    os.environ["TMAC_HOME"] = os.environ.get("TMAC_TEST_HOME") or _home.name
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or its threads spin while other workers hold the cores
    os.environ["TMAC_TAKE_ALL"] = "1"  # or what the plug-in takes would depend on this CPU's timings
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process that a test starts compiles every module again
    # Zig takes half a minute to build each C library, and keys them on their contents, so runs share those.
    (_zig := Path(__file__).parents[1] / "build/zig-cache").mkdir(parents=True, exist_ok=True)
    (_cache := Path(os.environ["TMAC_HOME"], "cache")).mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(OSError):  # Windows lets few users make links
        (_cache / "zig").symlink_to(_zig)

settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


@pytest.fixture
def unverified(monkeypatch):
    """Lets a bundle with a wrong kernel be exported."""
    monkeypatch.setattr("tmac_codegen.exporting.bundle.verify", lambda *_: None)


def pytest_addoption(parser):
    parser.addoption("--schedule", metavar="FILE|NAME", help="run the conformance suite on this schedule alone")
    parser.addoption("--share", type=int, default=1, metavar="N", help="run about one in N of the slow tests")
    parser.addoption("--share-seed", default="", metavar="TEXT", help="chooses that share")
    parser.addoption("--save-skipped", type=Path, metavar="FILE", help="write the names of the skipped tests")
    parser.addoption("--only", type=Path, metavar="FILE", help="run only the tests that --save-skipped wrote there")


def pytest_configure(config):
    if name := config.getoption("--schedule"):
        try:
            find_schedule(name)
        except TmacError as error:
            raise pytest.UsageError(str(error)) from None
    os.environ["TMAC_TESTED_SCHEDULE"] = name or ""  # the cases are made as their module is imported
    os.environ["TMAC_TESTS_ARE_QUICK"] = "1" * config.option.markexpr.startswith("not slow and not")  # and are many


def _case_of(item):
    """A kernel's case. One that is only a name has no library to share."""
    case = item.callspec.params.get("case", "") if hasattr(item, "callspec") else ""
    return "" if isinstance(case, str) else case


def _place_of(item):
    case = _case_of(item)
    return item.path.stem not in _LONGEST, str(getattr(case, "format", "")), str(case)


def _is_in_share(item, options):
    """A case's tests are in or out together, since they share a library."""
    if options.share == 1 or not item.get_closest_marker("slow"):
        return True
    return Random(f"{options.share_seed} {_case_of(item) or item.nodeid}").randrange(options.share) == 0


def pytest_collection_modifyitems(config, items):
    """The tests of a format, and within it of a case, run one after another.

    They are then mostly in one worker, which makes their weights and builds their library once.
    The files with the longest tests come first, so that no worker is left with one of those at the end.
    """
    only = config.option.only and set(config.option.only.read_text(encoding="utf-8").splitlines())
    kept, left = [], []
    for item in items:
        is_named = only is None or item.nodeid in only
        (kept if is_named and _is_in_share(item, config.option) else left).append(item)
    config.hook.pytest_deselected(items=left)
    items[:] = sorted(kept, key=_place_of)


def pytest_collection_finish():
    gc.freeze()  # or each full collection of garbage walks all the tests, and TVM's modules
    gc.set_threshold(10_000)


def pytest_terminal_summary(terminalreporter, config):
    skipped = terminalreporter.stats.get("skipped", [])
    if config.option.save_skipped:
        config.option.save_skipped.write_text("".join(f"{report.nodeid}\n" for report in skipped), encoding="utf-8")
    if reasons := Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped):
        counts = "; ".join(f"{reason} ({count:,})" for reason, count in reasons.most_common())
        terminalreporter.write_line(f"Skipped {len(skipped):,}: {counts}")


def pytest_unconfigure():
    _home.cleanup()
