"""Runs the system's own tools. One that is missing skips its test, except in CI."""

import os
import shutil
import subprocess

import pytest


def attempt(*command, **options):
    if not shutil.which(command[0]) and not os.environ.get("CI"):
        pytest.skip(f"{command[0]} is not installed")
    return subprocess.run(command, capture_output=True, text=True, **options)


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
