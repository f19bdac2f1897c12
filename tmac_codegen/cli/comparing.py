"""`tmac compare`, in steps that `tmac survey` takes too."""

import dataclasses
import json
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ..runtime.errors import TmacError
from . import printing

if TYPE_CHECKING:
    from ..devices.device import Device
    from ..llama_cpp import comparing


def compare(options: Namespace) -> None:
    from ..devices.addresses import open_device

    if options.bundle is not None and (options.schedule or options.memory):
        raise TmacError("a bundle has its own layouts and schedules: give --schedule and --memory to `tmac export`")
    with open_device(options.device) as device, tempfile.TemporaryDirectory() as scratch:
        setting, bundle = setting_of(options, device), options.bundle
        if bundle is None and (options.schedule or options.device != "local"):
            with printing.working("Building kernels"):
                export_plugin(setting.files[0], bundle := Path(scratch, "bundle"), device, options)
        result = whole_model(setting, bundle)
    if options.json:
        print(json.dumps(dataclasses.asdict(result), indent=1))
    else:
        printing.whole_model(result)


def setting_of(options: Namespace, device: "Device") -> "comparing.Setting":
    from ..llama_cpp import comparing, places

    trial = comparing.Trial(
        options.threads,
        options.prompt,
        options.tokens,
        options.rounds,
        options.text,
        options.memory,
        options.context,
        options.cache,
        takes_all=bool(options.schedule),
    )
    place = places.place_of(device, options.device)
    with printing.working("Fetching the model" if options.device == "local" else "Sending the model"):
        return comparing.Setting.of(device, place, options.model, trial, options.llama_cpp, options.ik_llama_cpp)


def whole_model(setting: "comparing.Setting", bundle: Path | None) -> "comparing.Comparison":
    from ..llama_cpp import comparing

    with printing.bar() as bar:
        task = bar.add_task("Starting", total=None, note="")
        return comparing.compare(
            setting, bundle, lambda step, done, total: bar.update(task, description=step, completed=done, total=total)
        )


def export_plugin(model: Path, bundle: Path, device: "Device", options: Namespace) -> int:
    """A bundle for this device alone, which is then checked there. Returns the number of checks."""
    from ..devices import checking
    from ..exporting.bundle import export as export_bundle
    from ..planning.choosing import winners

    target, name = dataclasses.replace(device.target("host"), system=device.bundle_system), device.processor.name
    export_bundle(
        model,
        bundle,
        "host" if options.device == "local" else target,
        tuned_for=name if winners([target], here=name)[0] else None,
        schedule=options.schedule,
        memory=options.memory,
        ggml=True,
    )
    results = list(checking.check(bundle, options.device))
    if wrong := [result for result in results if not result.passed]:
        raise TmacError(f"the kernel for {wrong[0].subject} is wrong on {device.name} (NMSE {wrong[0].nmse:.1e})")
    return len(results)
