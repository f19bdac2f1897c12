"""Lowers a scheduled definition to a bare C function, which needs nothing of TVM's runtime."""

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..definitions.definition import Definition, Expr, PrimFunc, View
from ..targets import Target

CACHE_LINE = 64
_PREFETCH = "tmac.prefetch."
_LLVM_OPTIONS = {
    "opt-level": 2,
    "fast-math-contract": True,  # fused multiply-adds, and no other liberty with floats
    "cl-opt": [
        "-unroll-runtime:bool=false",  # unrolling is the schedule's business
        # These three keep LLVM from calling libc.
        "-disable-loop-idiom-all:bool=true",
        "-max-store-memset:uint=4096",
        "-max-store-memcpy:uint=4096",
    ],
}


def lower(definition: Definition, function: PrimFunc, symbol: str, target: Target) -> Expr:
    """Returns TVM's module of LLVM code."""
    llvm = tvm.target.Target({"kind": "llvm", "mtriple": target.triple, "mcpu": target.cpu, **_LLVM_OPTIONS})
    llvm, blocks, loops = llvm.with_host(llvm), s_tir.transform, tirx.transform
    module = tvm.IRModule({symbol: function.with_attr("global_symbol", symbol)})
    module = _apply(
        module,
        loops.BindTarget(llvm),
        blocks.LowerInitBlock(),
        blocks.PlanAndUpdateBufferAllocationLocation(),
        blocks.ConvertBlocksToOpaque(),
        blocks.CompactBufferAllocation(),
        blocks.LowerMatchBuffer(),
        blocks.StmtSimplify(),
        blocks.LowerOpaqueBlock(),
    )
    module[symbol] = _with_pointers(definition, _with_prefetches(module[symbol]))
    module = _apply(
        module,
        loops.FlattenBuffer(),
        loops.VectorizeLoop(True),
        loops.UnrollLoop(),
        loops.StmtSimplify(),
        loops.RemoveNoOp(),
        loops.ConvertSSA(),
        loops.LowerIntrin(),
    )
    return tvm.get_global_func("target.build.llvm")(module, llvm)


def prefetch(sch: Expr, loop: Expr, tensor: str, nbytes: int, distance: int) -> None:
    """A step for schedules. Each turn of `loop` prefetches `nbytes`, from `distance` bytes past its row of `tensor`.

    A row is the tensor's last axis. A prefetch never faults, so it may point past the end.
    """
    sch.annotate(loop, f"{_PREFETCH}{tensor}", f"{nbytes} {distance}")


def _apply(module: Expr, *passes: Expr) -> Expr:
    return tvm.ir.transform.Sequential(passes)(module)


def _with_prefetches(function: PrimFunc) -> PrimFunc:
    def expand(loop: Expr) -> Expr:
        wanted = {key.removeprefix(_PREFETCH): text for key, text in loop.annotations.items() if _PREFETCH in key}
        if not wanted:
            return loop
        loads: dict[str, Expr] = {}
        tvm_ffi.structural_walk(loop.body, (tvm.ir.TensorLoad, lambda load: loads.update({load.source.name: load})))
        calls = []
        for tensor, text in wanted.items():
            nbytes, distance = map(int, text.split())
            row = tirx.address_of(loads[tensor].source[*loads[tensor].indices[:-1], 0])
            for ahead in range(distance, distance + nbytes, CACHE_LINE):
                address = tirx.call_intrin(row.ty, "tirx.handle_add_byte_offset", row, ahead)
                calls.append(tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", address, 0, 3, 1)))
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, tirx.stmt_seq(*calls, loop.body))

    return tvm_ffi.structural_map(function, (tirx.For, expand))


def _with_pointers(definition: Definition, function: PrimFunc) -> PrimFunc:
    """Stands in for TVM's calling convention: each view becomes a strided buffer behind a pointer argument."""
    byte_pointer = tvm.ir.PointerType(tvm.ir.PrimType("uint8"), "global")
    pointers = {name: tirx.Var(name, byte_pointer) for name in definition.pointers}
    count = len(definition.views)
    scalars = dict(zip(definition.scalars, function.params[count:], strict=True))
    declarations, replacements = [], {}
    for view, dense in zip(definition.views, function.params[:count], strict=True):
        strides = [_substitute(stride, scalars) for stride in _strides(view)]
        buffer = tirx.decl_buffer(dense.shape, dense.dtype, dense.name, strides=strides, data_alignment=1, layout=None)
        data = tirx.call_intrin(buffer.data.ty, "tirx.handle_add_byte_offset", pointers[view.pointer], view.offset)
        declarations.append(tirx.DeclBuffer(buffer, data=data))
        replacements[dense] = buffer
    body = tirx.stmt_seq(*declarations, _substitute(function.body, replacements))
    return tirx.PrimFunc([*pointers.values(), *scalars.values()], body, function.ret_type, function.attrs)


def _strides(view: View) -> list[Expr]:
    dense = [1]
    for extent in reversed(view.tensor.shape[1:]):
        dense.insert(0, dense[0] * extent)
    return [tirx.const(0, "int64") + stride for stride in (*view.strides, *dense[len(view.strides) :])]


def _substitute(node: Expr, replacements: dict[Expr, Expr]) -> Expr:
    return tvm_ffi.structural_map(node, (tirx.Var, lambda variable: replacements.get(variable, variable)))
