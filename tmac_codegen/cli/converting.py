"""`tmac convert`."""

from argparse import Namespace

from . import printing


def convert(options: Namespace) -> None:
    from .. import converting

    with printing.bar() as bar:
        task = bar.add_task("Reading", total=None, note="")
        result = converting.convert(
            options.checkpoint,
            options.output,
            round_scales=options.round_scales,
            progress=lambda name, done, total: bar.update(
                task, description="Writing", completed=done, total=total, note=name
            ),
        )
    sizes = ", ".join(f"{size / 1e6:.1f} MB of {name}" for name, size in result.nbytes.items())
    print(f"Wrote {result.path}: {sizes}.")
    if result.rounded:
        worst = max(result.rounded.values())
        print(f"Scales were rounded in {len(result.rounded)} tensors, by an NMSE of {worst:.1e} at most.")
    else:
        print("Every weight has the checkpoint's value.")
