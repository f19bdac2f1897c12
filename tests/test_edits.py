"""Kernels and trials follow what is compiled, through a schedule's file and the modules beside it."""

from dataclasses import replace

import pytest
from stored.making import WORKLOAD, logged, problem, shipped  # noqa: F401

import tmac_codegen as tmac
from tmac_codegen.exporting import folder
from tmac_codegen.planning import choosing, records
from tmac_codegen.planning.kernels import Kernel
from tmac_codegen.planning.registry import Wanted, find_schedule, lineup
from tmac_codegen.targets import TARGETS
from tmac_codegen.tuner.building import Builders
from tmac_codegen.tuner.history import standing_trials

pytestmark = pytest.mark.usefixtures("shipped")

SCHEDULE = """
from stored.faulty import HEURISTIC, Panels
{top}

class Mine(Panels):
    def space(self, problem):
        return [HEURISTIC, HEURISTIC.but(prefetch=1024)]

    def accumulate(self, sch, layout, knobs):
        {inside}
        super().accumulate(sch, layout, knobs.but(prefetch=distance(knobs["prefetch"])))

schedule = Mine()
"""


def write(path, rule="knob", top="from steps import distance", inside=""):
    files = {"mine.py": SCHEDULE.format(top=top, inside=inside), "steps.py": "from rules.far import distance"}
    files["rules/far.py"] = f"def distance(knob):\n    return {rule}"
    folder.write(path, {name: text.encode() for name, text in files.items()})
    return path / "mine.py"


def rivals(path):
    return lineup(TARGETS["avx2"], problem().workload.format, Wanted(path))


def kernel(schedule):
    found = rivals(schedule)
    return Kernel(found.target, found.schedules[0], found.layout, found.schedules[0].untuned(problem()))


@pytest.mark.parametrize(
    "how",
    [{}, {"top": "from .steps import distance"}, {"top": "", "inside": "from steps import distance"}],
    ids=["plain", "relative", "in a method"],
)
def test_an_edit_beside_a_schedule_changes_its_kernels_only_if_it_changes_their_code(tmp_path, how):
    def built(place, rule):
        found = kernel(write(tmp_path / place, rule, **how))
        return found.key, found.source, found.object("tmac")

    first = built("one", "knob * 1")
    assert not set(built("one", "knob * 2")) & set(first)
    assert built("one", "knob + 0  # the same code") == first
    assert not set(built("another", "knob * 4")) & set(first)


def test_a_schedule_that_is_changed_in_memory_gets_new_kernels(tmp_path):
    schedule = find_schedule(write(tmp_path, inside="distance = lambda knob: self.distance"))
    schedule = type(schedule)()
    keys = set()
    for schedule.distance in (512, 1024):
        keys.add(kernel(schedule).key)
    assert len(keys) == 2


def test_a_mistake_beside_a_schedule_is_one_clear_error(tmp_path):
    with pytest.raises(tmac.TmacError, match=r"can't be loaded: SyntaxError.*far\.py"):
        find_schedule(write(tmp_path, "(("))


def test_trials_stand_while_their_code_does_and_a_winner_lends_its_knobs_after_that(tmp_path):
    (best,) = tmac.tune(WORKLOAD, "avx2", threads=1, schedule=write(tmp_path), minutes=5)
    trials = [record for record in logged() if record.status == "ok"]

    with Builders() as builders:

        def standing(rule, asked=best.problem, baseline=best.baseline):
            found = rivals(write(tmp_path, rule))
            kept = standing_trials(trials, asked, found, found.schedules[0], baseline, builders)
            return sorted(record.knobs["prefetch"] for record in kept)

        assert standing("knob  # a comment") == standing("knob", problem(threads=2)) == [512, 1024]
        assert standing("768 if knob == 1024 else knob") == [512]
        assert standing("knob", baseline="another heuristic") == []
        assert standing("knob + 64") == standing("knob + 64", problem(threads=2)) == []

    def choice(rule):
        return choosing.choose(problem(), rivals(write(tmp_path, rule)), choosing.winners([TARGETS["avx2"]])[0])

    assert "earlier version" not in choice("knob  # a comment").origin
    assert "earlier version" in choice("knob + 64").origin
    assert choice("knob + 64").knobs == best.knobs


def test_a_winner_is_current_for_every_system(tmp_path):
    linux = kernel(write(tmp_path))
    windows = replace(linux, target=replace(linux.target, system="windows"))
    assert (windows.source == linux.source, windows.key == linux.key) == (True, False)


def test_a_winner_is_current_whatever_its_kernel_is_called(tmp_path, monkeypatch):
    found, key, sources = kernel(write(tmp_path)), Kernel.key.fget, set()
    for digit in "09f":
        monkeypatch.setattr(Kernel, "key", property(lambda each, digit=digit: key(each)[:11] + digit + key(each)))
        sources.add(found.source)
    assert len(sources) == 1


def test_every_shipped_winner_still_applies(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(Kernel, "source", "")  # compiling them all would take a minute
    found = [record for path in records.shipped_logs() for record in records.read_log(path)]
    assert found
    for record in found:
        wanted = Wanted(memory={"whole-grids16": 1.1, "wide-grids16": 1.6}.get(record.layout))
        field = lineup(TARGETS[record.target], record.problem.workload.format, wanted)
        choice = choosing.choose(record.problem, field, [choosing.Winner(record, True)])
        assert (choice.schedule.name, choice.knobs) == (record.schedule, {"panel_inputs": 0, **record.knobs})
