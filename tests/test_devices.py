"""Devices on this machine: a real sshd, RPC tracker and adb on loopback, and a script that stands in for adb."""

# ruff: noqa: F811
import shutil
import socket
import struct
import time
from types import SimpleNamespace

import pytest
from device_fixtures import adb, command, phone, plug_in, ssh  # noqa: F401
from stored.faulty import HEURISTIC, Faulty, Panels
from stored.making import WORKLOAD, logged, problem, shipped, write_gguf  # noqa: F401
from tools import require, riscv_cpu

import tmac_codegen as tmac
from tmac_codegen.cli import main
from tmac_codegen.compiler import toolchain
from tmac_codegen.devices import checking, links, remote, rig, ring, rpc
from tmac_codegen.devices.addresses import open_device, open_devices
from tmac_codegen.devices.worker import Crashed
from tmac_codegen.planning.kernels import Kernel
from tmac_codegen.planning.registry import lineup
from tmac_codegen.runtime.cores import Cores
from tmac_codegen.targets import find_target
from tmac_codegen.tuner import building

pytestmark = pytest.mark.usefixtures("shipped")


@pytest.fixture
def farm():
    import tvm.rpc
    from tvm.rpc.tracker import Tracker

    tracker = Tracker("127.0.0.1", 19190, 19290, silent=True)
    address = "127.0.0.1", tracker.port
    servers = [
        tvm.rpc.Server("127.0.0.1", 19300, 19400, key="farm", tracker_addr=address, silent=True) for _ in range(2)
    ]
    try:
        deadline = time.monotonic() + 60
        while tvm.rpc.connect_tracker(*address).summary()["queue_info"].get("farm", {}).get("free") != 2:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        yield f"rpc://127.0.0.1:{tracker.port}/farm"
    finally:
        for process in (*servers, tracker):
            process.terminate()


def tune(address, schedule):
    return tmac.tune(WORKLOAD, "avx2", device=address, threads=1, schedule=schedule, minutes=5)


@pytest.mark.parametrize("kind", ["adb", "ssh", "farm"])
def test_a_device_tunes_and_checks(request, kind, tmp_path):
    address = request.getfixturevalue(kind)
    (best,) = tune(address, Faulty())
    assert best.knobs == HEURISTIC
    assert [record.knobs["prefetch"] for record in logged() if record.status == "wrong"] == [1024]
    write_gguf(tmp_path / "m.gguf")
    results = list(checking.check(tmac.export(tmp_path / "m.gguf", tmp_path / "out", "avx2", weights=True), address))
    assert {result.passed for result in results} == {True}
    assert results[-1].weights.startswith("2 in weights.safetensors")


def test_adb_with_no_phone_two_phones_a_locked_one_and_one_that_is_unplugged(plug_in):
    def refusal(address):
        with pytest.raises(tmac.TmacError) as caught:
            open_device(address)
        return str(caught.value)

    assert "no devices" in refusal("adb")
    phone, locked = plug_in(), plug_in(allows_debugging=False)
    assert "name one, as in adb:SERIAL" in refusal("adb")
    assert "unauthorized" in refusal(f"adb:{locked.serial}")
    assert "not found" in refusal("adb:another")
    with open_device(f"adb:{phone.serial}") as device:
        data = bytes(range(256)) * 5000 + b"\n~.\r\n"  # several messages, and what a terminal would act on
        with device.session() as runner:
            assert runner.holding(data).read() == data
        phone.unplug()
        with pytest.raises(tmac.TmacError, match=r"connection to adb:\S+ was lost"), device.session() as runner:
            runner.holding(data)


def test_a_farm_lends_its_free_devices_and_says_when_all_are_busy(farm, monkeypatch):
    with open_devices(farm) as devices:
        assert len(devices) == 2
        with monkeypatch.context() as patch, pytest.raises(tmac.TmacError, match=r"after 0.2 seconds, .* still busy"):
            patch.setattr(rpc, "QUEUE_SECONDS", 0.2)
            open_device(farm)
    with open_device(farm), open_devices(farm) as rest:  # the request that gave up holds no device
        assert len(rest) == 1
    with pytest.raises(tmac.TmacError, match="no device with the key 'barn'"):
        tune(farm.replace("farm", "barn"), Panels())


def test_a_silent_tracker_or_device_times_out(farm, monkeypatch):
    from tvm.rpc import base

    monkeypatch.setattr(rpc, "TRACKER_SECONDS", 1)
    monkeypatch.setattr(rpc, "QUEUE_SECONDS", 0.5)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        socket.create_connection(rpc.Farm.parse(farm)[:2]) as tracker,
    ):
        port = silent.getsockname()[1]
        with pytest.raises(tmac.TmacError, match=rf"the tracker at 127.0.0.1:{port} has not answered"):
            open_device(f"rpc://127.0.0.1:{port}/farm")

        # It registers as a server does, and then hangs.
        tracker.sendall(struct.pack("<i", base.RPC_TRACKER_MAGIC))
        base.recvall(tracker, 4)
        for message in (
            [base.TrackerCode.UPDATE_INFO, {"key": "server:hung", "addr": [None, port]}],
            [base.TrackerCode.PUT, "hung", (port, "hung:1"), None],
        ):
            base.sendjson(tracker, message)
            assert base.recvjson(tracker) == base.TrackerCode.SUCCESS
        with pytest.raises(tmac.TmacError, match=r"the device 'hung' .* has not answered"):
            open_device(farm.replace("farm", "hung"))


@pytest.mark.oracle
@pytest.mark.parametrize("bits", [256, 128, 0])
def test_ssh_tunes_a_riscv_board_or_says_what_it_lacks(ssh, command, tmp_path, monkeypatch, bits):
    """The server's shell gives another `uname`, and starts the runner under QEMU."""
    require("qemu-riscv64")
    monkeypatch.setattr("tmac_codegen.devices.ring._MOST_COPIES", 2)
    (tmp_path / "bin" / "ssh").rename(tmp_path / "real")
    board = f"s/^uname -sm$/echo Linux riscv64/; s|^.cache/tmac/runner|qemu-riscv64 -cpu {riscv_cpu(bits)} &|"
    command(
        "ssh", f"""for last; do :; done; exec {tmp_path}/real $1 $2 $3 $4 $5 $6 $7 "$(echo "$last" | sed '{board}')" """
    )
    options = {"device": ssh, "threads": 1, "batches": 1, "minutes": 0.001}
    if bits < 256:
        with pytest.raises(tmac.TmacError, match=f"lacks {'v, ' * (not bits)}zvl256b, so it can't run riscv-v"):
            tmac.tune(WORKLOAD, "riscv-v", **options)
        with pytest.raises(tmac.TmacError, match=r"no target runs .* vectors of 256 bits or more"):
            tmac.tune(WORKLOAD, **options)
    else:
        (best,) = tmac.tune(WORKLOAD, **options)
        assert (best.target, best.status) == ("riscv-v", "best")


def test_tuning_a_phone_ends_with_an_android_export(phone, capsys):
    assert main(["tune", WORKLOAD, "--device", phone, "--target", "avx2", "--minutes", "0.001", "--threads", "1"]) == 0
    assert "--os android" in capsys.readouterr().out.splitlines()[-1]


def test_termux_is_tuned_for_android_from_a_cpu_with_no_target(ssh, command, tmp_path, monkeypatch, capsys):
    """The server's PATH has only these programs, and no `sh`."""
    (tools := tmp_path / "usr/bin").mkdir(parents=True)
    for name in ("uname", "mkdir", "cat", "chmod", "mv"):
        (tools / name).symlink_to(shutil.which(name))
    (tools / "getprop").write_text("#!/bin/sh\necho '[ro.build.version.sdk]: [34]'\n")
    (tools / "getprop").chmod(0o700)
    (tmp_path / "bin" / "ssh").rename(tmp_path / "real")
    command("ssh", f'exec {tmp_path}/real $1 $2 $3 $4 $5 $6 $7 "PATH={tools}; $8"')
    monkeypatch.setattr("tmac_codegen.runtime.cpu.features", frozenset)
    options = ["--minutes", "0.001", "--threads", "1", "-o", str(tmp_path / "out")]
    assert main(["tune", WORKLOAD, "--device", ssh, *options]) == 0
    assert "--os android" in capsys.readouterr().out.splitlines()[-1]
    assert main(["check", str(tmp_path / "out"), "--device", ssh]) == 0


def test_a_dropped_connection_blames_no_candidate_and_the_run_resumes(phone, monkeypatch):
    real = links.Pipe.exchange

    def dropping(link, request, timeout):
        if len(logged()) == 5:
            link._child.process.kill()
            raise ConnectionError("device offline")
        return real(link, request, timeout)

    with monkeypatch.context() as patch:
        patch.setattr(links.Pipe, "exchange", dropping)
        with pytest.raises(tmac.TmacError, match=r"connection to adb:my phone was lost \(device offline\)"):
            tune(phone, Panels())
    tune(phone, Panels())
    assert [record.status for record in logged()] == ["ok"] * 12 + ["best"]


@pytest.mark.parametrize(("body", "failure"), [("__builtin_trap();", Crashed), ("for (;;) {}", TimeoutError)])
@pytest.mark.parametrize("kind", ["local", "phone"])
def test_a_device_outlives_a_kernel_that_crashes_or_hangs(phone, monkeypatch, kind, body, failure):
    address = phone if kind == "phone" else kind
    target, candidate, real = find_target("avx2"), building.Candidate(Panels(), HEURISTIC), Kernel.object
    rivals = lineup(target, problem().workload.format, candidate.schedule)
    good = building.build(problem(), rivals, candidate)

    def broken(kernel, prefix):
        source = f"void {kernel.symbol(prefix)}(void) {{ {body} }}".encode()
        return toolchain.compile_c("k.c", {"k.c": source}, target) if kernel.knobs else real(kernel, prefix)

    monkeypatch.setattr(Kernel, "object", broken)
    with open_device(address) as device:
        with monkeypatch.context() as patch, pytest.raises(failure):
            if failure is TimeoutError:
                patch.setattr("tmac_codegen.devices.device._LEAST_TIMEOUT", 0.5)
            device.time(problem(), [good, building.build(problem(), rivals, candidate)], 1)
        assert (device.time(problem(), [good, good], 3) > 0).sum() == 6


@pytest.mark.parametrize(
    ("times", "pauses", "gauge"), [([1.1], [], 1), ([2, 1.5, 1.2], [2, 8], 1), ([2] * 4, [2, 8, 20, 0], 2)]
)
def test_a_hot_device_is_left_to_cool(monkeypatch, times, pauses, gauge):
    slept, readings = [], iter(times)
    monkeypatch.setattr(rig, "time", SimpleNamespace(sleep=slept.append))
    hot = SimpleNamespace(_pass_seconds=1, _first_seconds=lambda passes: next(readings))
    rig.Rig._cool(hot)
    assert (slept, hot._pass_seconds) == (pauses, gauge)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo 'adb: device unauthorized.' >&2; exit 1", "unauthorized"),
        ("echo 'adb: device offline' >&2; exit 1", "offline"),
        ("echo 'adb: more than one device/emulator' >&2; exit 1", "adb:SERIAL"),
        ("echo 'Linux armv7l'", "armv7l"),
        ("echo 'Linux ppc64le'", "ppc64le"),
    ],
)
def test_a_phone_that_cannot_be_used_gets_one_clear_error(command, script, cause):
    command("adb", script)
    with pytest.raises(tmac.TmacError, match=cause):
        tune("adb", Panels())


@pytest.mark.parametrize(
    ("line", "emulated"),
    [("[ro.boot.qemu]: [1]", True), ("[ro.hardware]: [ranchu]", True), ("[ro.kernel.qemu]: [0]", False)],
)
def test_androids_emulator_is_known_under_any_serial(phone, command, line, emulated):
    command("getprop", f"echo '[ro.build.type]: [user]'; echo '{line}'")
    with open_device(phone, "x86_64") as device:
        assert device.is_emulator == emulated


@pytest.mark.parametrize("words", [f"tune {WORKLOAD}", f"bench {WORKLOAD}", "compare m.gguf", "survey m.gguf -o out"])
def test_no_command_times_an_emulator(phone, command, capsys, words):
    command("getprop", "echo '[ro.boot.qemu]: [1]'")
    assert main([*words.split(), "--device", phone]) == 1
    assert "is an emulator, whose times say nothing" in capsys.readouterr().err


def test_a_phones_ring_follows_its_own_cache(phone, monkeypatch):
    real = remote.Runner.file
    monkeypatch.setattr(remote.Runner, "file", lambda self, path: "4K" if "/size" in path else real(self, path))
    monkeypatch.setattr("tmac_codegen.runtime.cpu.last_cache_bytes", lambda: 300 << 20)
    large = problem("w2g128z:4096x4096").workload
    with open_device(phone) as device:
        assert 256 << 20 <= ring.copies_for(large, 1, device.cache_bytes) * large.nbytes < 270 << 20


def test_nothing_is_logged_for_a_core_that_the_phone_refuses(phone, monkeypatch):
    monkeypatch.setattr(remote, "linux_cores", lambda *_: Cores((1023,), 1))
    with pytest.raises(tmac.TmacError, match="won't keep a thread on core 1023"):
        tune(phone, Panels())
    assert not logged()


@pytest.mark.parametrize("address", ["usb", "ssh://", "ssh://host/path", "rpc://host/key", "adb:"])
def test_a_malformed_address(address):
    with pytest.raises(tmac.TmacError, match="is not a device"):
        links.connector(address)
