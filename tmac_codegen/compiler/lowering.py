"""Lowers a scheduled definition to a bare C function, which needs nothing of TVM's runtime."""

from collections.abc import Sequence
from typing import Any, Protocol

import tvm
from tvm import s_tir, tirx

from ..definitions.definition import Definition, View
from ..definitions.rewriting import substitute
from ..definitions.types import Expr, PrimFunc
from ..machines.target import Target, architecture
from .halves import without_float16
from .indirect import has_indirect_loads, with_indirect_loads
from .overlapping import with_overlaps
from .prefetching import with_prefetches, with_row_prefetches
from .scheduling import LLVM_FLAGS
from .stack import with_aligned_stack
from .stopping_early import stopping_early
from .unswitching import with_unswitching

_LLVM_OPTIONS = {"fast-math-contract": True}  # fused multiply-adds, and no other liberty with floats
_LLVM_FLAGS = [
    "-unroll-runtime:bool=false",  # unrolling is the schedule's business
    # These three keep LLVM from calling libc.
    "-disable-loop-idiom-all:bool=true",
    "-max-store-memset:uint=4096",
    "-max-store-memcpy:uint=4096",
]


class Module(Protocol):
    """TVM's module of LLVM code."""

    def inspect_source(self, kind: str) -> str: ...
    def write_to_file(self, path: str, kind: str) -> None: ...


def llvm_target(target: Target, flags: Sequence[str] = ()) -> Any:
    attributes = [name if name.startswith("-") else f"+{name}" for name in target.attributes]
    machine = {"mtriple": _triple(target), "mcpu": target.cpu, "mattr": attributes}
    options = _LLVM_OPTIONS | {"cl-opt": [*_LLVM_FLAGS, *architecture(target.arch).llvm_flags, *flags]}
    return tvm.target.Target({"kind": "llvm", "opt-level": 2, **machine, **options})


def _triple(target: Target) -> str:
    return target.triple.replace("-linux", "-unknown-linux")  # or LLVM misses Android, and uses its reserved register


def _indirect_flags(tokens: int) -> list[str]:
    """For kernels that load a table's entries one by one. LLVM would gather them, or load all indices first.

    Its scheduler is therefore shown few instructions at a time. A batch's products spill unless it sees a few more.
    """
    return ["-slp-threshold:int=100000", f"-misched-limit:uint={8 if tokens == 1 else 16}"]


def lower(
    definition: Definition, function: PrimFunc, symbol: str, target: Target, tokens: int = 1, elastic: bool = False
) -> Module:
    flags = str(function.attrs.get(LLVM_FLAGS, "")).split()
    llvm = llvm_target(target, flags + (_indirect_flags(tokens) if has_indirect_loads(function) else []))
    # TVM's passes aren't told the CPU. Where vectors may have any length, they would undo the schedule's fixed ones.
    plain = tvm.target.Target({"kind": "llvm", "mtriple": _triple(target)})
    llvm, blocks, loops = llvm.with_host(llvm), s_tir.transform, tirx.transform
    if not target.has_float16:
        function = without_float16(function)
    module = tvm.IRModule({symbol: function.with_attr("global_symbol", symbol)})
    module = _apply(
        module,
        loops.BindTarget(plain.with_host(plain)),
        blocks.LowerInitBlock(),
        blocks.PlanAndUpdateBufferAllocationLocation(),
        blocks.ConvertBlocksToOpaque(),
        blocks.CompactBufferAllocation(),
        blocks.LowerMatchBuffer(),
        blocks.StmtSimplify(),
        blocks.LowerOpaqueBlock(),
    )
    if elastic:
        module[symbol] = stopping_early(definition, module[symbol])
    function = with_overlaps(with_prefetches(definition, with_indirect_loads(module[symbol])))
    module[symbol] = with_unswitching(with_row_prefetches(_with_pointers(definition, function)))
    module = _apply(
        module,
        loops.FlattenBuffer(),
        loops.VectorizeLoop(True),
        loops.UnrollLoop(),
        loops.StmtSimplify(),
        loops.RemoveNoOp(),
        loops.ConvertSSA(),
    )
    module[symbol] = with_aligned_stack(module[symbol])
    return tvm.get_global_func("target.build.llvm")(_apply(module, loops.LowerIntrin()), llvm)


def _apply(module: object, *passes: object) -> Any:
    return tvm.ir.transform.Sequential(passes)(module)


def _with_pointers(definition: Definition, function: PrimFunc) -> PrimFunc:
    """Stands in for TVM's calling convention: each view becomes a strided buffer behind a pointer argument."""
    byte_pointer = tvm.ir.PointerType(tvm.ir.PrimType("uint8"), "global")
    pointers = {name: tirx.Var(name, byte_pointer) for name in definition.pointers}
    count = len(definition.views)
    scalars = dict(zip(definition.scalars, function.params[count:], strict=True))
    declarations, replacements = [], {}
    for view, dense in zip(definition.views, function.params[:count], strict=True):
        strides = [substitute(stride, scalars) for stride in strides_of(view)]
        buffer = tirx.decl_buffer(dense.shape, dense.dtype, dense.name, strides=strides, data_alignment=1, layout=None)
        offset = substitute(view.offset, scalars)
        data = tirx.call_intrin(buffer.data.ty, "tirx.handle_add_byte_offset", pointers[view.pointer], offset)
        declarations.append(tirx.DeclBuffer(buffer, data=data))
        replacements[dense] = buffer
    body = tirx.stmt_seq(*declarations, substitute(function.body, replacements))
    return tirx.PrimFunc([*pointers.values(), *scalars.values()], body, function.ret_type, function.attrs)


def strides_of(view: View) -> list[Expr]:
    dense: list[Any] = [1]
    for extent in reversed(view.tensor.shape[1:]):
        dense.insert(0, dense[0] * extent)
    return [tirx.const(0, "int64") + stride for stride in (*view.strides, *dense[len(view.strides) :])]
