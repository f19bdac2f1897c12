"""`tmac survey`: the other commands in turn, on one device, and then a page and a folder of what they found."""

import contextlib
import dataclasses
import datetime
import sys
from argparse import Namespace
from importlib.metadata import version
from pathlib import Path

from ..runtime.errors import TmacError
from . import comparing, printing

_BATCHES, _LAYER_ROUNDS = (1, 256), 5


def survey(options: Namespace) -> None:
    from ..bench import benchmark
    from ..devices.addresses import open_device
    from ..exporting import folder
    from ..planning import records
    from ..planning.registry import Wanted, installed
    from ..planning.selection import select
    from ..report.results import Results
    from ..report.survey_page import write_page
    from ..runtime import manifest
    from ..tuner.tuning import tune

    output, address = Path(options.output), options.device
    bundle, page = output / "bundle", output / "report.html"
    with open_device(address) as device:
        # Whatever can be wrong with the command is found before the tuning.
        target, name = device.target("host"), device.processor.name
        output.mkdir(parents=True, exist_ok=True)
        companions = folder.companions("tmac", dataclasses.replace(target, system=device.bundle_system))
        folder.check_destination(bundle, "tmac", [manifest.NAME, *companions])
        layers = select(options.layers, [target])
        if layers.attention:
            raise TmacError("--layers takes shapes, such as Q4_0:4096x4096")
        setting = comparing.setting_of(options, device)
        same_llama_cpp = f"{'device:' * (address != 'local')}{setting.stock.folder}"
        field = benchmark.Field(
            variants=[Wanted(memory=options.memory)],
            peers=["llama.cpp"],
            llama_cpp=same_llama_cpp,
        )
        bench, model = benchmark.Bench(field, device), setting.files[0]

        with _step(f"Tuning {name} for {options.minutes:g} minutes"):
            threads = setting.trial.threads
            winners = tune(model, device=address, minutes=options.minutes, threads=threads, memory=options.memory)
        with _step("Exporting and checking"):
            checks = comparing.export_plugin(model, bundle, device, options)
        with _step("Timing layers"):
            timings = list(bench.results(benchmark.problems_of(layers, _BATCHES, [1], 0), _LAYER_ROUNDS))
        print("Timing the model", file=sys.stderr)
        comparison = comparing.whole_model(setting, bundle)

    # A rerun starts with the layers that an earlier one didn't reach, so the log has more than this run's winners.
    selection, schedules = select(model, [target]), {schedule.name for schedule in installed()}
    schedules |= {winner.schedule for winner in winners}
    trials = [
        record
        for record in records.read_log(records.log_path(name))
        if record.problem.workload in (*selection.layers, *selection.attention)
        and (record.target, record.pinned) == (target.name, "")
        and record.status != "layout"
        and record.schedule in schedules
    ]
    latest = {(record.problem, record.layout): record for record in trials if record.status == "best"}
    figures = {"release": version("tmac-codegen"), "date": datetime.date.today().isoformat(), "cpu": name}
    figures |= {"system": device.bundle_system, "target": target.name}
    measured = {
        "checks": checks,
        "layers": [each.to_json() for each in timings],
        "model": dataclasses.asdict(comparison),
    }
    printing.whole_model(comparison)
    results = Results.of(figures | measured, list(latest.values()))
    write_page(results, trials, page)
    print(f"Wrote {page}, and {bundle} with the plug-in.")
    print(f"To contribute these results, copy {results.write(output)} into the project's tuned_configs.")


def _step(description: str) -> contextlib.AbstractContextManager[None]:
    print(description, file=sys.stderr)
    return printing.working("")
