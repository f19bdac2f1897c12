"""Every command and snippet in the manual runs, page by page, on smaller layers and for less time."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from stored.making import shipped, write_gguf  # noqa: F401
from tiny_checkpoints import tiny
from tools import adb_script, path_from, require, run

from tmac_codegen.compiler.estimating import PROGRAM

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SMALLER = {
    r"(?<=:)(\d+x\d+|llama-2-7b)(?! -o out\ncc)": "64x256",
    r"(tmac tune .*?)( --minutes \d+)?( +#.*)?$": r"\1 --minutes 0.001",
    r"--threads 1,4": "--threads 1",
    r"(tmac bench .*)": r"\1 --rounds 1",
    r"(tmac compare \S+)": r"\1 --rounds 1 --prompt 8 --tokens 2 --context 64",
    r"(tmac survey .*)": r"\1 --minutes 0.001 --layers Q4_0:256x256 --rounds 1 --prompt 8 --tokens 2 --context 0",
    r"--device adb (.*)--llama-cpp \S+": r"\1",  # a build for Android. test_compare.py has a phone with a llama.cpp.
    r"llama-server": "llama-bench -p 8 -n 2 -r 1",  # which ends
    r"python app\.py": "python -c pass",
    r"scripts/test (tests/test_conformance.py .*)": r"pytest -p no:cacheprovider \1 -k 'accuracy and w2g128z'",
    r"scripts/test (-m .*)": r"pytest -p no:cacheprovider \1",
    r"^(scripts/test|scripts/quickstart|pip install \.)( +#.*)?$": "",  # this suite, and test_install.py
}
# They need a peer, or take minutes.
HEAVY = r"llama[._-]cpp|llama-bench|tmac (run|compare|survey)|--ggml|scripts/benchmark|-m oracle"
HEAVY += r"|(ablation|quality)\.py|riscv|--device qemu"
# What a command needs of the system.
TOOLS = {r"^\s*cc ": "cc", r"--stage cycles|_(cycles|instructions)\.py": PROGRAM}


def script(page, heavy):
    steps = []
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL):
        for pattern, replacement in SMALLER.items() if language == "sh" else ():
            code = re.sub(pattern, replacement, code, flags=re.MULTILINE)
        steps += code.splitlines() if language == "sh" else [f"python - <<'END'\n{code}END"]
    return "\n".join(step for step in steps if step and (heavy or not re.search(HEAVY, step)))


def runs():
    for page in PAGES:
        if page.name == "pytorch.md":  # run in tests/pytorch
            continue
        if quick := script(page, heavy=False):
            yield pytest.param(quick, id=page.name)
        if (whole := script(page, heavy=True)) != quick:
            yield pytest.param(whole, id=f"all-of-{page.name}", marks=pytest.mark.oracle)


@pytest.mark.parametrize("commands", list(runs()))
@pytest.mark.usefixtures("shipped")
def test_a_page_runs(commands, tmp_path):
    for pattern, tool in TOOLS.items():
        if re.search(pattern, commands, re.MULTILINE):
            require(tool)
    for name in ("examples", "tests", "tuned_configs", "setup.cfg"):
        (tmp_path / name).symlink_to(ROOT / name)
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    write_gguf(tmp_path / "model.gguf")
    tiny().write(tmp_path / "checkpoint")
    if "_cycles.py llama.cpp" in commands:
        (tmp_path / "llama.cpp").symlink_to(path_from("LLAMA_CPP_SOURCE"))
    programs = [tmp_path, Path(sys.executable).parent]
    if re.search("llama-bench|tmac (compare|survey)", commands):
        programs.append(path_from("LLAMA_CPP") / "bin")
        shutil.copy(path_from("LLAMA_CPP_MODEL"), tmp_path / "model.gguf")
    (adb := tmp_path / "adb").write_text(f"#!/bin/sh{adb_script(tmp_path)}")
    adb.chmod(0o700)
    path = ":".join(map(str, [*programs, os.environ["PATH"]]))
    run("bash", "-ec", commands, cwd=tmp_path, env=os.environ | {"PATH": path})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            assert heading in [
                re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
                for title in re.findall(r"^#+ (.*)", target.read_text(), re.M)
            ]
