"""Turns each `definitions.definition.further` into the indirect load that it stands for."""

import tvm
import tvm_ffi

from ..definitions.definition import FURTHER
from ..definitions.rewriting import find_all
from ..definitions.types import Expr, PrimFunc


def has_indirect_loads(function: PrimFunc) -> bool:
    return any(map(_is_indirect, find_all(tvm.ir.Call, function.body)))


def with_indirect_loads(function: PrimFunc) -> PrimFunc:
    return tvm_ffi.structural_map(function, (tvm.ir.Call, _load))


def _is_indirect(call: tvm.ir.Call) -> bool:
    return getattr(call.op, "name", "") == FURTHER


def _load(call: tvm.ir.Call) -> Expr:
    if not _is_indirect(call):
        return call
    element, distance = call.args
    *outer, last = element.indices
    return element.source[*outer, last + distance.astype(last.ty.dtype)]
