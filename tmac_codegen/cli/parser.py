"""The command line's grammar."""

import argparse
import re

_RUN = "run llama.cpp, or any program that uses ggml, on our kernels"
_SURVEYED = "TQ2_0", "Q2_K", "Q3_K", "Q4_0", "Q4_K", "Q6_K", "Q8_0", "IQ4_XS", "IQ2_XXS"


def _count(text: str) -> int:
    if not (text.strip().isdecimal() and int(text) >= 1):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def _counts(text: str) -> list[int]:
    return list(dict.fromkeys(map(_count, text.split(","))))


def _lengths(text: str) -> list[int]:
    return [] if text.strip() == "0" else _counts(text)


def _names(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",")))


def _setting(text: str) -> tuple[str, list[int]]:
    if not (found := re.fullmatch(r"(\w+)=(-?[0-9]{1,18}(?:,-?[0-9]{1,18})*)", text.replace(" ", ""))):
        raise argparse.ArgumentTypeError(f"{text!r} is not KNOB=VALUE or KNOB=VALUE,VALUE, such as prefetch=0,2048")
    return found[1], list(dict.fromkeys(map(int, found[2].split(","))))


def _add_memory(command: argparse.ArgumentParser) -> None:
    summary = "let grid types take faster layouts, of up to this multiple of their size (default: 1.1; IQ1: 1.25)"
    command.add_argument("--memory", type=float, metavar="TIMES", help=summary)


def _add_whole_model(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="a GGUF file, or a Hugging Face id such as owner/repo:Q4_K_M")
    command.add_argument("--threads", type=_count, metavar="N", help="default: the fast cores")
    command.add_argument("--prompt", type=_count, default=128, metavar="N", help="tokens in the prompt (default: 128)")
    command.add_argument("--tokens", type=_count, default=32, metavar="N", help="tokens to decode (default: 32)")
    command.add_argument(
        "--context",
        type=_lengths,
        default=[4096],
        metavar="N,...",
        help="the long contexts to time too, or 0 for none (default: 4096)",
    )
    command.add_argument("--cache", default="f16", metavar="TYPE[/TYPE]", help="of keys, and values (default: f16)")
    command.add_argument("--rounds", type=_count, default=3, help="runs of each contender (default: 3)")
    command.add_argument("--text", metavar="FILE", help="512 tokens or more for the logits (default: Python's manual)")


def run_parser() -> argparse.ArgumentParser:
    """Apart from the rest, whose choices need numpy."""
    run = argparse.ArgumentParser(prog="tmac run", description=_RUN)
    _add_memory(run)
    run.add_argument("--bundle", metavar="DIR", help="use the kernels and weights of this `export --ggml`")
    run.add_argument("program", nargs=argparse.REMAINDER, metavar="COMMAND...", help="the program and its arguments")
    return run


def parser() -> argparse.ArgumentParser:
    from importlib.metadata import version

    from ..runtime.cpu import SYSTEM, SYSTEMS
    from ..workloads.presets import PRESETS

    workload = (
        "FORMAT:OUTPUTSxINPUTS (w2g128z:4096x4096); a quantised model's file, folder or Hugging Face id; "
        f"FORMAT:MODEL to quantise dense weights; or FORMAT:PRESET ({', '.join(PRESETS)}); "
        "or attention:HEADS/KEY_HEADS:SIZE:TYPE (attention:32/8:128:F16)"
    )
    top = argparse.ArgumentParser(prog="tmac", description="Generates and tunes CPU kernels for low-bit LLM weights.")
    top.add_argument("--version", action="version", version=f"tmac-codegen {version('tmac-codegen')}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, workloads: bool = True) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        if workloads:
            added.add_argument("workloads", nargs="+", metavar="WORKLOAD", help=workload)
        return added

    commands.add_parser("run", help=_RUN, description=_RUN, parents=[run_parser()], add_help=False)
    compare = command("compare", "time a model in llama.cpp, stock and on our kernels", workloads=False)
    convert = command("convert", "write a quantised checkpoint as a GGUF model, exactly", workloads=False)
    survey = command("survey", "tune, check and compare on a device, and write a page of the results", workloads=False)
    command("targets", "list the targets, and which this machine runs", workloads=False)
    tune = command("tune", "search for the fastest kernels on a device")
    export = command("export", "write a bundle: libraries, a C header and a Python runtime")
    check = command("check", "run a bundle against the reference", workloads=False)
    bench = command("bench", "time kernels beside the memory read limit and peers")
    show = command("show", "print a kernel at one stage of its making")
    report = command("report", "write an HTML page from tuning logs", workloads=False)

    export.add_argument("--target", default="host", metavar="T,...", help="from `tmac targets` (default: host)")
    for each in (tune, bench, show):
        each.add_argument("--target", default="host", metavar="T", help="one of `tmac targets` (default: host)")
    for each in (tune, export, show, compare):
        each.add_argument("--schedule", metavar="FILE|NAME", help="a schedule, in place of each format's default")
    for each in (tune, export, show, bench):
        each.add_argument("--set", type=_setting, action="append", default=[], metavar="KNOB=V,...", help="pin a knob")
    for each in (tune, export, show, bench, compare, survey):
        _add_memory(each)
    for each in (tune, bench):
        each.add_argument("--threads", type=_counts, metavar="N,...", help="default: this process's fast cores")
        each.add_argument("--context", type=_count, default=4096, metavar="N", help="attention's keys (default: 4096)")
    for each in (bench, compare, survey):
        each.add_argument(
            "--llama-cpp",
            metavar="DIR",
            help="its prefix or build, or device:DIR for one on the device (default: the one on the PATH)",
        )
    for each in (compare, survey):
        each.add_argument("--device", default="local", metavar="D", help="local, adb[:SERIAL] or ssh://HOST")
        _add_whole_model(each)
    for each in (tune, check, bench):
        each.add_argument(
            "--device",
            default="local",
            metavar="D",
            help="local, adb[:SERIAL], ssh://HOST, rpc://HOST:PORT/KEY or qemu",
        )

    bench.add_argument("--batch", type=_counts, default=[1], metavar="B,...", help="tokens in a call (default: 1)")
    tune.add_argument(
        "--batch", type=_counts, metavar="B,...", help="tokens in a call (default: 1; for a model, 1,256)"
    )
    tune.add_argument("--minutes", type=float, help="the time budget (default: 0.5 for each search; for a model, 10)")
    tune.add_argument("--layouts", action="store_true", help="also choose each format's layout, for these batches")
    tune.add_argument("-o", "--output", metavar="DIR", help="then export a bundle to this folder")
    export.add_argument("-o", "--output", metavar="DIR", required=True, help="the bundle's folder")
    export.add_argument(
        "--os", default=SYSTEM, choices=list(SYSTEMS), help="the system to link for (default: this one)"
    )
    export.add_argument("--tuned-for", metavar="CPU", help="whose tuning results to use (default: this machine's)")
    export.add_argument("--name", default="tmac", metavar="PREFIX", help="replaces `tmac` in files and symbols")
    export.add_argument("--weights", action="store_true", help="also pack the model's weights")
    export.add_argument(
        "--ggml",
        nargs="?",
        const=True,
        metavar="LLAMA_CPP",
        help="also build a plug-in for llama.cpp, and try it with this program, prefix or source tree",
    )
    show.add_argument("--stage", required=True, choices=["te", "tir", "llvm", "asm", "layout", "cycles"])
    show.add_argument("--batch", type=_count, default=1, metavar="B", help="tokens in a call (default: 1)")
    report.add_argument("logs", nargs="*", metavar="LOG", help="trials.jsonl files (default: all of yours)")
    report.add_argument("-o", "--output", default="report.html", metavar="FILE", help="default: report.html")
    check.add_argument("bundle", metavar="DIR")
    bench.add_argument(
        "--against", type=_names, default=[], metavar="PEER,...", help="llama.cpp, ik_llama.cpp, onnxruntime"
    )
    bench.add_argument("--schedule", type=_names, action="extend", metavar="FILE|NAME,...", help="schedules to compare")
    bench.add_argument("--bundle", metavar="DIR", help="time this bundle, not the kernels that `linear` would use")
    bench.add_argument("--rounds", type=_count, default=15, help="timings of each contender (default: 15)")
    bench.add_argument("--json", action="store_true", help="print the same figures as JSON")
    convert.add_argument("checkpoint", metavar="CHECKPOINT", help="a safetensors model's folder or Hugging Face id")
    convert.add_argument("-o", "--output", metavar="MODEL.gguf", required=True, help="the file to write")
    convert.add_argument("--round-scales", action="store_true", help="accept scales that float16 can't hold")
    compare.add_argument("--ik-llama-cpp", metavar="DIR", help="a build of ik_llama.cpp, for a third column")
    compare.add_argument("--bundle", metavar="DIR", help="use the plug-in of this `export --ggml`")
    compare.add_argument("--json", action="store_true", help="print the same figures as JSON")
    survey.add_argument("-o", "--output", metavar="DIR", required=True, help="for the bundle, the page and the results")
    survey.add_argument("--minutes", type=float, default=10, help="the time budget for tuning (default: 10)")
    survey.add_argument(
        "--layers",
        type=_names,
        default=[f"{name}:4096x4096" for name in _SURVEYED],
        metavar="WORKLOAD,...",
        help=f"to time beside ggml's (default: {', '.join(_SURVEYED)} at 4096x4096)",
    )
    survey.set_defaults(schedule=None, ik_llama_cpp=None)
    return top
