"""Devices on this machine: a real sshd and adb on loopback, and a script that stands in for adb."""

import getpass
import os
import socket
import subprocess

import pytest
from android_device import adb_server
from tools import adb_script, require, run


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Puts a shell script first on the PATH."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def install(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o700)

    return install


@pytest.fixture
def phone(command, tmp_path):
    command("adb", adb_script(tmp_path, "-s 'my phone'"))
    return "adb:my phone"


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    with adb_server(tmp_path, monkeypatch) as plug_in:
        yield plug_in


@pytest.fixture
def adb(plug_in):
    plug_in()
    return "adb"


@pytest.fixture
def ssh(command, tmp_path):
    require("/usr/sbin/sshd")
    for key in ("host", "user"):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {
        "ListenAddress": f"127.0.0.1:{port}",
        "HostKey": tmp_path / "host",
        "AuthorizedKeysFile": tmp_path / "user.pub",
        "StrictModes": "no",
        "PidFile": "none",
        "ForceCommand": f'cd {tmp_path} && eval "$SSH_ORIGINAL_COMMAND"',
    }
    (tmp_path / "sshd").write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
    (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
    command(
        "ssh",
        f'exec /usr/bin/ssh -F none -i {tmp_path}/user -o UserKnownHostsFile={tmp_path}/known -o BatchMode=yes "$@"',
    )
    with subprocess.Popen(["/usr/sbin/sshd", "-D", "-e", "-f", tmp_path / "sshd"], stderr=subprocess.PIPE) as server:
        try:
            assert b"listening" in (said := server.stderr.readline()), said
            yield f"ssh://{getpass.getuser()}@127.0.0.1:{port}"
        finally:
            server.kill()
