"""The instructions that a kernel runs for one record, in order, read from its assembly without running it."""

import itertools
import re
import subprocess
from collections.abc import Iterator, Set
from typing import NamedTuple, TypeAlias

from ..runtime.errors import TmacError
from .lowering import Module

PROGRAM = "opt-22"
Edges: TypeAlias = dict[int, set[int]]


class Trace(NamedTuple):
    record: list[str]  # with each inner loop written out
    busiest: list[str]  # the straight run of code that takes the most of them


def trace(module: Module) -> Trace:
    """The loop over records is the first to end of those whose length is known only at run time."""
    blocks, edges = _blocks(module.inspect_source("asm"))
    loops = list(_loops(set(edges), edges, None))
    turns = list(itertools.takewhile(bool, _turns(module)))
    *inner, record = loops[: len(turns) + 1]
    path = _written_out(record, inner, turns)
    busiest = max(record, key=lambda block: path.count(block) * len(blocks[block]))
    return Trace([line for block in path for line in blocks[block]], blocks[busiest])


def trace_whole(module: Module) -> list[str]:
    """All that a kernel runs, where it has no branches but loops of fixed lengths."""
    blocks, edges = _blocks(module.inspect_source("asm"))
    path = _written_out(list(edges), list(_loops(set(edges), edges, None)), _turns(module))
    return [line for block in path for line in blocks[block] if "ret" not in line.split()[0]]


def _written_out(path: list[int], loops: list[list[int]], turns: list[int]) -> list[int]:
    """Some blocks, with each loop among them repeated."""
    for loop, count in reversed(list(zip(loops, turns, strict=True))):  # the outermost first
        rest = (block for block in path if block not in loop[1:])
        path = [each for block in rest for each in (loop * count if block == loop[0] else [block])]
    return path


def _blocks(assembly: str) -> tuple[list[list[str]], Edges]:
    """The kernel's runs of straight code, and where each may lead."""
    blocks: list[list[str]] = [[]]
    labels = {}
    for line in assembly.partition(".Lfunc_end")[0].splitlines():
        if line.startswith(".LBB"):
            labels[line.partition(":")[0]] = len(blocks)
            blocks.append([])
        elif re.match(r"\s+[a-z]", line):
            blocks[-1].append(line)
            if ".LBB" in line or "ret" in line.split()[0]:
                blocks.append([])
    edges: Edges = {}
    for number, block in enumerate(blocks):
        words = block[-1].split() if block else [""]
        goes_on = not re.fullmatch(r"b|j|jmp|jump|retq?", words[0]) and number + 1 < len(blocks)
        edges[number] = {number + 1} if goes_on else set()
        edges[number] |= {labels[label] for label in re.findall(r"\.LBB\w+", " ".join(words))}
    return blocks, edges


def _loops(blocks: set[int], edges: Edges, head: int | None) -> Iterator[list[int]]:
    """The loops within a loop, and then those that follow, in the order in which they end. Each starts at its head."""
    reach = {block: _reached(block, edges, blocks - {head}) for block in blocks}
    cycles = {frozenset(other for other in reach[block] if block in reach[other]) for block in blocks} - {frozenset()}
    for cycle in sorted(cycles, key=lambda cycle: -len(reach[min(cycle)])):
        first = min(block for outside in edges.keys() - cycle for block in edges[outside] & cycle)
        yield from _loops(set(cycle), edges, first)
        yield sorted(cycle, key=lambda block: (block < first, block))


def _reached(start: int, edges: Edges, allowed: Set[int]) -> set[int]:
    found: set[int] = set()
    front = edges[start] & allowed
    while front:
        found |= front
        front = {following for block in front for following in edges[block] & allowed} - found
    return found


def _turns(module: Module) -> list[int]:
    """Each loop's length, in the same order, from LLVM's own analysis. It is 0 where that is unknown."""
    passes = "-passes=print<loops>,print<scalar-evolution>"
    analysis = passes, "-scalar-evolution-classify-expressions=0", "-disable-output"
    try:
        done = subprocess.run([PROGRAM, *analysis], input=module.inspect_source("ll"), capture_output=True, text=True)
    except FileNotFoundError:
        raise TmacError(f"estimating cycles needs {PROGRAM}, which is in Debian's package llvm-22") from None
    if done.returncode:
        raise OSError(f"{PROGRAM} failed: {done.stderr.strip()}")
    outermost = re.findall(r"^Loop at depth 1 containing: (\S+?)<header>", done.stderr, re.M)
    counted = r"^Loop (\S+): (?:backedge-taken count is (?:i\d+ (\d+)$)?|Unpredictable back)"
    turns: list[int] = []
    nest: list[int] = []
    for header, count in re.findall(counted, done.stderr, re.M):
        nest.append(int(count) + 1 if count else 0)
        if header in outermost:  # LLVM lists the last nest first
            turns, nest = nest + turns, []
    return turns
