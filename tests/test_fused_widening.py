"""What `avx2-fused-dot` saves, and where it is used. The conformance suite proves its answers."""

import pytest
from stored.making import problem

from tmac_codegen import Format, TmacError
from tmac_codegen.planning.kernels import Kernel
from tmac_codegen.planning.registry import lineup
from tmac_codegen.targets import TARGETS

AVX2, FUSED = TARGETS["avx2"], "avx2-fused-dot"


@pytest.mark.parametrize(("name", "first"), [("Q6_K", 4), ("IQ2_XS", 4), ("w8g128", 4), ("Q3_K", 16), ("Q2_K", None)])
def test_it_takes_the_batches_that_repay_it(name, first):
    rivals = lineup(AVX2, Format.parse(name))
    taken = [batch for batch in range(1, 65) if rivals.favourite(batch).name == FUSED]
    assert taken == (list(range(first, 65)) if first else [])


def test_it_refuses_a_format_with_nothing_to_fuse():
    with pytest.raises(TmacError, match="nothing to fuse in Q4_0: use avx2-dot"):
        lineup(AVX2, Format.parse("Q4_0"), FUSED)


def assembly(name, **knobs):
    prompt = problem(f"{name}:64x256", 64)
    rivals = lineup(AVX2, prompt.workload.format, FUSED)
    (schedule,) = rivals.schedules
    return (
        Kernel(AVX2, schedule, rivals.layout, schedule.untuned(prompt).but(**knobs)).module("t").inspect_source("asm")
    )


@pytest.mark.parametrize(("name", "quads"), [("Q3_K", 8), ("Q6_K", 4), ("IQ2_XS", 4), ("IQ4_XS", 2)])
def test_one_multiplication_widens_and_weighs_a_run(name, quads):
    code = assembly(name)
    assert code.count("vpmaddubsw") == quads * code.count("vpmaddwd") > 0
    assert "vpmulld" not in code


def test_a_wide_tile_prefetches_each_line_of_its_next_tokens():
    """A span of Q6_K's workspace is 128 bytes, 32 of corrections and a unit, which is three lines."""
    narrow, wide = [assembly("Q6_K", prefetch=0, held=2, tokens=tokens).count("prefetcht0") for tokens in (32, 64)]
    assert wide - narrow == 2 * 3
