"""The plug-in of `tmac run` starts this, with a path and a model's workloads, when it lacks their kernels."""

import sys
from pathlib import Path

from ..llama_cpp.running import write_kernels
from ..runtime.errors import TmacError
from . import printing


def main(path: str, listed: str) -> int:
    workloads = listed.split()
    types = ", ".join(dict.fromkeys(workload.partition(":")[0] for workload in workloads))
    print(f"tmac: building this CPU's kernels for {types}. They are kept for the next run.", file=sys.stderr)
    try:
        with printing.bar() as bar:
            task = bar.add_task("Building kernels", total=None, note="")
            write_kernels(workloads, Path(path), lambda done, total: bar.update(task, completed=done, total=total))
    except (TmacError, OSError, MemoryError) as error:
        print(f"tmac: the kernels could not be built: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))
