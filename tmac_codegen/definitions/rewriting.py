"""Searching and rewriting TVM's programs."""

from typing import Any, TypeVar

import tvm_ffi
from tvm import tirx

from ..definitions.types import Expr

Node = TypeVar("Node")


def find_all(kind: type, root: object) -> list[Any]:
    """The nodes of one of TVM's classes."""
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found


def substitute(root: Node, replacements: dict[Expr, Expr]) -> Node:
    return tvm_ffi.structural_map(root, (tirx.Var, lambda variable: replacements.get(variable, variable)))
