"""Searching and rewriting TVM's programs."""

import tvm_ffi
from tvm import tirx

from ..definitions.definition import Expr


def find_all(kind: type, root: Expr) -> list[Expr]:
    found: list[Expr] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found


def substitute(root: Expr, replacements: dict[Expr, Expr]) -> Expr:
    return tvm_ffi.structural_map(root, (tirx.Var, lambda variable: replacements.get(variable, variable)))
