"""A definition needs no schedule, and an instruction's code does what its meaning says."""

from typing import ClassVar

import cloudpickle
import numpy as np
import pytest
from kernel_cases import (
    CASES,
    GAUSSIAN_BOUND,
    Case,
    error_against_terms,
    gaussian,
    library_of,
    random_weights,
)
from traits import DETAILS, PATHS, accumulations, arithmetics, covering, decoders, schedules, within

from tmac_codegen.knobs import Knobs
from tmac_codegen.machines.x86.avx2 import ADD_PAIRS
from tmac_codegen.schedule import Schedule
from tmac_codegen.targets import TARGETS


class Unscheduled(Schedule):
    name = "unscheduled"
    targets = ("avx2",)
    knobs: ClassVar = {"streams": (1,), "tokens": (1,), "panel": (1,)}

    def __init__(self, owner):
        self.name = f"unscheduled {owner.name}"
        self.define_precompute, self.define_accumulate = owner.define_precompute, owner.define_accumulate
        self.span_bytes = owner.span_bytes

    def precompute(self, sch, layout):
        pass

    def accumulate(self, sch, layout, knobs):
        pass

    def heuristic(self, problem):
        return Knobs(streams=1, tokens=1, panel=1)


DEFINITIONS = covering(CASES, within(arithmetics, accumulations, decoders), *DETAILS)
WITH_INSTRUCTIONS = covering([case for case in CASES if not case.target.emulated], within(schedules, *PATHS))


@pytest.mark.parametrize("case", DEFINITIONS, ids=str)
def test_a_definition_with_no_schedule_is_right(case):
    weights, x = random_weights(case.format, 70, 600), gaussian(3, 600)
    library = library_of(Case(TARGETS["avx2"], Unscheduled(case.schedule), case.layout))
    assert error_against_terms(library.pack(weights)(x), weights, x) <= GAUSSIAN_BOUND


@pytest.mark.parametrize("case", WITH_INSTRUCTIONS, ids=str)
def test_instructions_give_what_their_meanings_give(case):
    weights, x = random_weights(case.format, 150, 600), gaussian(51, 600)
    native = library_of(case).pack(weights)(x)
    emulated = library_of(Case(case.target.emulation(), case.schedule, case.layout)).pack(weights)(x)
    np.testing.assert_allclose(native, emulated, atol=1e-5 * np.abs(native).max())


def test_an_instruction_that_was_used_and_then_pickled_is_registered_afresh():
    name = ADD_PAIRS.registered
    copied = cloudpickle.loads(cloudpickle.dumps(ADD_PAIRS))
    assert "registered" not in vars(copied)
    assert copied.registered == name
