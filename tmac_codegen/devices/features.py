"""Asks a device what it can run, with the code that a bundle itself asks with."""

from dataclasses import replace

from ..machines.target import architecture
from .programs import shared_library
from .runner import Runner


def features_of(runner: Runner) -> frozenset[str]:
    """Which of its architecture's features the device has. /proc/cpuinfo would not give the length of a vector."""
    family = architecture(runner.link.arch)
    names = sorted({name for target in family.targets for name in target.features})
    flags = [f"HAS_{name.upper()}" for name in names]
    bits = " | ".join(f"(found & {flag} ? 1ll : 0) << {bit}" for bit, flag in enumerate(flags))
    body = f"uint32_t found = tmac_cpu_features({' | '.join(flags)}); return {bits};" if names else "return 0;"
    source = f'#include "features.c"\nint64_t ask(void) {{ {body} }}\n'.encode()
    binary = shared_library({"ask.c": source}, replace(family.targets[-1], system="linux"), "ask")
    found = runner.call(runner.function(binary, "ask"))
    return frozenset(name for bit, name in enumerate(names) if found >> bit & 1)
