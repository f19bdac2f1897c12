"""Files reach a device whole and once, through the real adb and ssh clients."""

# ruff: noqa: F811
import random
import shutil
import subprocess
import sys
from pathlib import Path

import android_device
import pytest
from device_fixtures import adb, command, plug_in, ssh  # noqa: F401

from tmac_codegen import TmacError
from tmac_codegen.devices.shells import Lost, Shell
from tmac_codegen.llama_cpp.places import OnDevice
from tmac_codegen.llama_cpp.sending import needed_files
from tmac_codegen.runtime import cpu

DATA = random.Random(0).randbytes(4_000_000)
NAME = "it's a $(model).gguf"


@pytest.fixture(params=["adb", "ssh"])
def shell(request):
    return Shell.parse(request.getfixturevalue(request.param))


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").write_bytes(DATA)
    return {NAME: tmp_path / "model"}


@pytest.fixture
def sent(monkeypatch):
    """The bytes of each transfer."""
    sizes, real = [], Shell.run

    def run(shell, script, stdin=subprocess.DEVNULL):
        if hasattr(stdin, "tell"):
            sizes.append(len(DATA) - stdin.tell())
        return real(shell, script, stdin)

    monkeypatch.setattr(Shell, "run", run)
    return sizes


def test_a_file_is_sent_once_and_a_part_is_finished(shell, model, sent):
    there = Path(shell.send("model", model), NAME)
    assert there.read_bytes() == DATA
    assert shell.send("model", model) == there.parent
    there.unlink()
    (part := Path(f"{there}.part")).write_bytes(DATA[:1000])
    shell.send("model", model)
    assert (there.read_bytes(), sent) == (DATA, [len(DATA), len(DATA) - 1000])

    there.unlink()
    part.write_bytes(b"other")
    with pytest.raises(TmacError, match="damaged"):
        shell.send("model", model)
    assert not [*there.parent.iterdir()]

    part.symlink_to("/dev/full")
    with pytest.raises(TmacError, match=r"is full \(.*No space left"):
        shell.send("model", model)
    assert not [*there.parent.iterdir()]

    model[NAME].write_bytes(DATA[::-1])
    assert Path(shell.send("model", model), NAME).read_bytes() == DATA[::-1]


def test_nothing_is_sent_to_a_phone_with_no_room(adb, command, model, sent):
    command(
        "df",
        "echo 'Filesystem 1K-blocks Used Available Use% Mounted on'; echo '/dev/block/dm-5 9000 7000 2000 78% /data'",
    )
    with pytest.raises(TmacError, match=r"adb is full \(21 MB are needed for the model, and 2 are free\)"):
        Shell.parse(adb).send("model", model)
    assert not sent


def test_a_phone_is_unplugged_while_the_model_is_sent(plug_in, model, sent, monkeypatch, tmp_path):
    phone, real = plug_in(), android_device.Shell.take

    def take(stream, data):
        real(stream, data)
        if any(part.stat().st_size > len(DATA) // 2 for part in tmp_path.glob("tmac/*/*.part")):
            stream.process.stdin.close()
            stream.process.wait()
            phone.unplug()
            raise ConnectionError

    with monkeypatch.context() as patch, pytest.raises(Lost, match=r"was lost .* run the same command"):
        patch.setattr(android_device.Shell, "take", take)
        Shell.parse(f"adb:{phone.serial}").send("model", model)
    assert not [*tmp_path.glob("tmac/*/*.gguf")]
    assert Path(Shell.parse(f"adb:{plug_in().serial}").send("model", model), NAME).read_bytes() == DATA
    assert 0 < sent[1] < 0.5 * len(DATA)


def test_a_scripts_failure_is_told_from_a_lost_connection(ssh):
    shell = Shell.parse(ssh)
    assert shell.run("printf 'a\\0b'; exit 255").stdout == b"a\0b"
    with pytest.raises(Lost, match="was lost"):
        shell.run("kill -9 $PPID")  # this session's process of the test's own server


def test_llama_cpp_is_found_on_the_device_or_its_absence_explained(adb, tmp_path, monkeypatch):
    place = OnDevice(adb, "android")
    if not shutil.which("llama-bench"):
        with pytest.raises(TmacError, match=r"no llama-bench on its PATH or in /data/local/tmp/llama\.cpp"):
            place.programs(None)
    with pytest.raises(TmacError, match="write device:/sdcard/llama"):
        place.programs("/sdcard/llama")
    (folder := tmp_path / "my llama's/build/bin").mkdir(parents=True)
    (folder / "llama-bench").touch()
    assert place.programs(f"device:{folder.parents[1]}") == folder
    with pytest.raises(TmacError, match="not built for Linux or Android"):
        place.programs(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="it takes Python for an ELF program")
def test_a_llama_cpp_for_another_cpu_is_refused(tmp_path):
    (tmp_path / "llama-bench").symlink_to(sys.executable)
    with pytest.raises(TmacError, match=f"built for {cpu.ARCH}, and the device is riscv64"):
        needed_files(tmp_path, ["llama-bench"], "riscv64")
