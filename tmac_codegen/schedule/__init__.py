"""The contract between a schedule and the rest of the product. Built-in schedules use nothing else."""

from .contract import PANEL_INPUTS, PROMPT, Schedule, serves
from .tunable import PRECOMPUTE_PREFIX, Tunable

__all__ = ["PANEL_INPUTS", "PRECOMPUTE_PREFIX", "PROMPT", "Schedule", "Tunable", "serves"]
