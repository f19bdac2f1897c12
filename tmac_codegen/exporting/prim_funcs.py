"""A kernel as plain TVM: a `PrimFunc` with fixed shapes, and the arrays that it takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike, NDArray
from tvm import tirx

from ..compiler.indirect import with_indirect_loads
from ..compiler.lowering import llvm_target, strides_of
from ..definitions.definition import Definition, View
from ..definitions.rewriting import substitute
from ..definitions.types import PrimFunc
from ..knobs import Knobs, Problem
from ..planning import choosing
from ..planning.kernels import Kernel
from ..planning.registry import Wanted
from ..runtime import QuantizedWeights, TmacError
from ..runtime.abi import HEADER_BYTES
from ..runtime.files import PathLike
from ..schedule import Schedule
from ..targets import find_target
from ..workloads import Workload
from .model_weights import packer


@dataclass(frozen=True)
class PrimFuncs:
    """`precompute` rounds one token's activations, and `accumulate` multiplies the batch. Outputs come last."""

    precompute: PrimFunc
    accumulate: PrimFunc
    _kernel: Kernel
    _problem: Problem

    @property
    def target(self) -> Any:
        """The `tvm.target.Target` to compile them for."""
        return llvm_target(self._kernel.target)

    def arguments(self, weights: QuantizedWeights, x: ArrayLike) -> list[NDArray[Any]]:
        """`accumulate`'s arrays: the packed weights' fields, what `precompute` makes of `x`, and room for `y`.

        That last array, reshaped to (batch, outputs), is the product.
        """
        kernel, workload, tokens = self._kernel, self._problem.workload, np.asarray(x, np.float32)
        if (weights.shape, tokens.shape) != (
            (workload.outputs, workload.inputs),
            (self._problem.batch, workload.inputs),
        ):
            raise TmacError(f"weights of {weights.shape} and activations of {tokens.shape} aren't for {self._problem}")
        packed, definition = packer(kernel.target, [kernel.layout]).packed(weights), kernel.definition()
        sizes = _sizes(kernel, self._problem)
        ordered = tokens if packed.order is None else tokens[:, packed.order]
        memory = {
            "weights": packed.data[HEADER_BYTES:],
            "workspace": self._workspace(ordered, sizes),
            "constants": np.frombuffer(definition.constants, np.uint8),
            "y": np.zeros(tokens.shape[0] * workload.outputs, np.float32).view(np.uint8),
        }
        arrays = [_array(view, memory[view.pointer], definition, sizes).copy() for view in definition.views]
        return [*arrays[:-1], np.array([packed.zero], np.float32), arrays[-1]]

    def _workspace(self, tokens: NDArray[np.float32], sizes: dict[str, int]) -> NDArray[np.uint8]:
        definition, compiled = self._kernel.precompute.definition(), tvm.compile(self.precompute, self.target)
        workspace = np.zeros((len(tokens), 64 * sizes["token_lines"]), np.uint8)
        for token, room in zip(tokens, workspace, strict=True):
            memory = {"x": np.ascontiguousarray(token).view(np.uint8), "workspace": room}
            arrays = [_array(view, memory[view.pointer], definition, sizes) for view in definition.views]
            tensors = [tvm.runtime.tensor(array.copy()) for array in arrays]
            compiled(*tensors)
            for array, tensor in zip(arrays[1:], tensors[1:], strict=True):
                array[...] = tensor.numpy()
        return workspace.reshape(-1)


def prim_funcs(
    workload: Workload | str,
    batch: int = 1,
    target: str = "host",
    *,
    scheduled: bool = True,
    schedule: Schedule | PathLike | None = None,
) -> PrimFuncs:
    """The kernels that `export` would choose or, unless `scheduled`, their bare definitions."""
    problem = Problem(Workload.parse(workload) if isinstance(workload, str) else workload, batch)
    if batch < 1:
        raise TmacError(f"a batch has at least one token, not {batch}")
    machine = find_target(target)
    (known,) = choosing.winners([machine], any_cpu=not machine.runs_here)
    rivals = choosing.lineup_in_use(machine, problem.workload.format, known, Wanted(schedule))
    choice = choosing.choose(problem, rivals, known)
    knobs = choice.knobs if scheduled else Knobs(streams=1, tokens=batch)
    kernel = Kernel(machine, choice.schedule, rivals.layout, choice.knobs.but(**knobs).but(panel_inputs=0))
    sizes = _sizes(kernel, problem)
    return PrimFuncs(_fixed(kernel.precompute, scheduled, sizes), _fixed(kernel, scheduled, sizes), kernel, problem)


def _sizes(kernel: Kernel, problem: Problem) -> dict[str, int]:
    """A kernel has no edge cases, since the driver deals with those."""
    assert kernel.knobs
    layout, workload = kernel.layout, problem.workload
    units = {"outputs": layout.rows * kernel.knobs["streams"], "inputs": layout.inputs, "batch": kernel.knobs["tokens"]}
    given = workload.outputs, workload.inputs, problem.batch
    for (name, unit), size in zip(units.items(), given, strict=True):
        if size % unit:
            raise TmacError(f"as a PrimFunc, the kernel for {problem} needs its {name} to be a multiple of {unit}")
    blocks, records, tiles = (size // unit for size, unit in zip(given, units.values(), strict=True))
    spans = records * layout.spans
    lines = -(-spans * kernel.span_bytes // 64)
    loops = {"blocks": blocks, "records": records, "tiles": tiles, "spans": spans}
    return loops | {"token_lines": lines, "y_stride": workload.outputs, "first": 0, "all_records": records}


def _fixed(kernel: Kernel, scheduled: bool, sizes: dict[str, int]) -> PrimFunc:
    """The sizes become constants. The constant zero point becomes an array of one, since tuners take only arrays."""
    definition = kernel.definition()
    with kernel.blaming_the_schedule():
        function: Any = with_indirect_loads(kernel.scheduled(definition) if scheduled else definition.function())
    scalars = {each.name: each for each in function.params[len(definition.views) :]}
    known = {each: tirx.const(sizes[name], "int64") for name, each in scalars.items() if name in sizes}
    function = function.specialize(known)
    if "zero" in scalars:
        *inputs, y, zero = function.params
        array = tirx.decl_buffer([1], "float32", "zero")
        body = substitute(function.body, {zero: array[0]})
        function = tirx.PrimFunc([*inputs, array, y], body, function.ret_type, function.attrs)
    named: PrimFunc = function.with_attr("global_symbol", "main")
    return named


def _array(view: View, memory: NDArray[np.uint8], definition: Definition, sizes: dict[str, int]) -> NDArray[Any]:
    scalars: Any = definition.scalars
    known = {each: tirx.const(sizes[each.name], "int64") for each in scalars if each.name in sizes}

    def number(value: object) -> int:
        return int(tvm.sym.Analyzer().simplify(substitute(value, known)))

    dtype, start = np.dtype(str(view.tensor.dtype)), memory[view.offset :]
    items = start[: len(start) // dtype.itemsize * dtype.itemsize].view(dtype)
    strides = [number(stride) * dtype.itemsize for stride in strides_of(view)]
    return as_strided(items, [number(extent) for extent in view.tensor.shape], strides)
