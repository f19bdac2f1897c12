"""Instructions made of LLVM's own vector operations, which every instruction set has."""

import functools
from collections.abc import Iterator

from tvm import tirx

from ..definitions.definition import Expr
from ..definitions.tables import run_mean
from .instruction import Instruction, load, splat


def _run_means(means: Expr, x: Expr) -> Iterator[Expr]:
    sizes = tirx.abs(load(x, 0, 8)) * tirx.Broadcast(tirx.const(0.25, "float32"), 8)
    for distance in (1, 2):
        sizes = sizes + tirx.Shuffle([sizes], [lane ^ distance for lane in range(8)])
    yield tirx.reinterpret("int32x8", sizes)


RUN_MEANS = Instruction(
    "run_means",
    {"means": ((8,), "int32"), "x": ((8,), "float32")},
    meaning=lambda x, i: run_mean(lambda at: x[at], i),
    code=_run_means,
)


def _across(operation: str, values: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin("int32", f"llvm.vector.reduce.{operation}", values)


def _reduction(count: int) -> dict[str, tuple[tuple[int, ...], str]]:
    return {"result": ((), "int32"), "values": ((count,), "int32")}


@functools.cache
def greatest(count: int) -> Instruction:
    return Instruction(
        f"greatest{count}",
        _reduction(count),
        meaning=lambda values, i: values[i],
        code=lambda result, values: [tirx.max(result[()], _across("smax", load(values, 0, count)))],
        sums=(count,),
        combine=tirx.max,
    )


@functools.cache
def total(count: int) -> Instruction:
    return Instruction(
        f"total{count}",
        _reduction(count),
        meaning=lambda values, i: values[i],
        code=lambda result, values: [result[()] + _across("add", load(values, 0, count))],
        sums=(count,),
    )


@functools.cache
def negative_total(count: int) -> Instruction:
    return Instruction(
        f"negative_total{count}",
        _reduction(count),
        meaning=lambda values, i: tirx.min(values[i], 0),
        code=lambda result, values: [
            result[()] + _across("add", tirx.min(load(values, 0, count), splat(0, "int32", count)))
        ],
        sums=(count,),
    )
