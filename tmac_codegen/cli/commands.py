"""One function for each command."""

import dataclasses
import itertools
import json
import shlex
import sys
import time
from argparse import Namespace
from pathlib import Path

from ..knobs import AttentionProblem, Problem, pins_of, pins_text
from ..planning.registry import Wanted
from ..runtime import cpu, manifest
from ..runtime.errors import TmacError
from ..targets import TARGETS, find_target
from . import printing
from .comparing import compare as compare
from .surveying import survey as survey

_SECONDS_BETWEEN_LINES = 5  # of progress, where there is no terminal to draw a bar on


def targets(options: Namespace) -> None:
    best = find_target("host").name if any(target.runs_here for target in TARGETS.values()) else None
    rows = [
        ["target", "runs here", ""],
        ["host", "yes" if best else "no", f"this machine, {cpu.name()}: {best or 'no target'}"],
    ]
    printing.table(rows + [[t.name, "yes" if t.runs_here else "no", t.description] for t in TARGETS.values()])


def tune(options: Namespace) -> None:
    from ..exporting import folder
    from ..exporting.bundle import export
    from ..planning.records import log_path
    from ..tuner import tuning

    jobs: list[tuning.Job] = []

    def starting(job: tuning.Job) -> None:
        if options.output:
            files = [manifest.NAME, *folder.companions("tmac", job.target)]
            folder.check_destination(Path(options.output), "tmac", files)
        printing.uncovered(job.selection)
        jobs.append(job)

    last_line = time.monotonic()
    with printing.bar() as bar:
        task = bar.add_task("Starting", total=None, note="")

        def report(now: tuning.Progress) -> None:
            nonlocal last_line
            if now.best and now.best.status == "layout":
                print(f"{now.problem.workload.format.label} takes the layout {now.best.detail}", flush=True)
                return
            where = f" on {now.devices} devices" * (now.devices > 1)
            note = f"{now.trials} trials{where}, {printing.standing(now.best)}"
            left = f"{note}, {now.seconds_left:.0f} s left"
            bar.update(
                task,
                description=str(now.problem),
                total=now.seconds,
                completed=now.seconds - now.seconds_left,
                note=left,
            )
            if now.finished and now.best:
                layout = f", in {now.best.layout}" * options.layouts
                rejection = f"\n  {now.best.detail}" * bool(now.best.detail)
                print(f"{now.problem}: {note}\n  {now.best.schedule} {now.best.knobs}{layout}{rejection}", flush=True)
            elif bar.disable and time.monotonic() > last_line + _SECONDS_BETWEEN_LINES:
                print(f"{now.problem}: {left}", file=sys.stderr)
                last_line = time.monotonic()

        winners = tuning.tune(
            options.workloads,
            options.target,
            device=options.device,
            minutes=options.minutes,
            batches=options.batch or None,
            threads=options.threads,
            schedule=options.schedule,
            knobs=dict(options.set),
            memory=options.memory,
            layouts=options.layouts,
            context=options.context,
            progress=report,
            starting=starting,
        )
    best, (job,) = winners[0], jobs
    wanted, system = job.searches, job.target.system
    if len(winners) < wanted:
        print(f"The time ran out after {len(winners)} of {wanted} searches. The same command goes on with the rest.")
    print(f"The trials are in {log_path(best.cpu)}")
    if options.output:
        printing.exported(
            export(
                [*job.selection.layers, *job.selection.attention],
                options.output,
                best.target,
                system=system,
                tuned_for=best.cpu,
                schedule=options.schedule,
                knobs=dict(options.set),
                memory=options.memory,
            )
        )
    command = ["tmac", "export", *options.workloads, "-o", options.output or "out", "--target", best.target]
    command += ["--os", system] if system != cpu.SYSTEM else []
    command += ["--schedule", options.schedule] if options.schedule else []
    command += ["--memory", str(options.memory)] if options.memory else []
    command += [f"--set={pins_text((pin,))}" for pin in pins_of(dict(options.set))]
    print(f"To export with these results:\n  {shlex.join([*command, '--tuned-for', best.cpu])}")


def export(options: Namespace) -> None:
    from ..exporting.bundle import export as export_bundle

    with printing.bar() as bar:
        task = bar.add_task("Building kernels", total=None, note="")
        bundle = export_bundle(
            options.workloads,
            options.output,
            options.target,
            system=options.os,
            name=options.name,
            tuned_for=options.tuned_for,
            schedule=options.schedule,
            knobs=dict(options.set),
            memory=options.memory,
            weights=options.weights,
            ggml=options.ggml,
            progress=lambda more, total: bar.update(task, description="Packing weights", total=total, advance=more),
        )
    printing.uncovered(bundle.selection)
    printing.exported(bundle)
    if options.ggml is None:
        return
    if not bundle.gguf_types:
        print("The plug-in will serve no model: llama.cpp reads GGUF files, and these formats are not GGUF's types.")
        return
    print(f"To run a GGUF model's {', '.join(bundle.gguf_types)} matrices on these kernels in llama.cpp:")
    if options.os == "linux":
        print(f"  {shlex.join(['tmac', 'run', '--bundle', str(bundle.path)])} llama-server -m MODEL.gguf")
    else:
        print("  give the plug-in's path to ggml_backend_load or GGML_BACKEND_PATH")


def check(options: Namespace) -> None:
    from ..devices import checking

    results = list(checking.check(options.bundle, options.device))
    printing.table([[r.subject, f"NMSE {r.nmse:.1e}", "ok" if r.passed else "WRONG"] for r in results])
    if wrong := sum(not result.passed for result in results):
        raise TmacError(f"{wrong} of the {len(results)} checks of {options.bundle} gave wrong answers")
    print(f"All {len(results)} checks gave right answers.")


def show(options: Namespace) -> None:
    from ..planning.selection import select
    from ..report import stages

    target = find_target(options.target)
    selection = select(options.workloads, [target])
    for workload in selection.layers:
        print(
            stages.show(
                Problem(workload, options.batch),
                target,
                options.stage,
                Wanted(options.schedule, pins_of(dict(options.set)), options.memory),
            )
        )
    for heads in selection.named_attention:
        problem = AttentionProblem(heads, options.batch)
        print(stages.show_attention(problem, target, options.stage, pins_of(dict(options.set))))


def report(options: Namespace) -> None:
    from ..report import write_report

    print(f"Wrote {options.output}, from {write_report(options.logs, options.output)} records.")


def bench(options: Namespace) -> None:
    from ..bench import benchmark
    from ..devices.addresses import open_device
    from ..planning.selection import select

    knobs = dict(options.set)
    settings = [pins_of(dict(zip(knobs, values, strict=True))) for values in itertools.product(*knobs.values())]
    variants = [Wanted(schedule, pins, options.memory) for schedule in options.schedule or [None] for pins in settings]
    field = benchmark.Field(options.target, variants, options.bundle, options.against, options.llama_cpp)
    with open_device(options.device) as device:
        ready = benchmark.Bench(field, device)
        selection = select(options.workloads, [ready.target])
        threads = options.threads or [device.default_threads]
        results = ready.results(
            benchmark.problems_of(selection, options.batch, threads, options.context), options.rounds
        )
        if options.json:
            peers = {"peers": ready.versions, "baseline": ready.baseline and dataclasses.asdict(ready.baseline)}
            rows = [result.to_json() for result in results]
            print(json.dumps({"cpu": device.processor.name, **peers, "results": rows}, indent=1))
            return
        print(f"CPU: {device.processor.name}")
        if ready.baseline:
            print(ready.baseline)
        printing.uncovered(selection)
        for result in results:
            printing.compared(result)
