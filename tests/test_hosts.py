"""What differs between the systems that the generator runs on. These pass on each of them."""

import ctypes
import os
import struct
import subprocess
import sys
import time

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from stored.making import assert_right, python, weights, write_gguf

import tmac_codegen as tmac
from tmac_codegen.cli import main
from tmac_codegen.devices import links
from tmac_codegen.devices.worker import Crashed, Worker
from tmac_codegen.llama_cpp.launching import keeps_prompts_on_the_cpu
from tmac_codegen.machines.arm import from_sysctl
from tmac_codegen.runtime import Library, cpu, windows
from tmac_codegen.runtime.cores import Cores
from tmac_codegen.targets import best_target, find_target


def test_this_cpu_has_a_name_a_target_and_cores():
    assert cpu.name() != "unknown"
    assert find_target("host").runs_here
    assert 1 <= cpu.cores().default_threads <= cpu.usable_cores() <= os.cpu_count()


@pytest.mark.parametrize(
    ("brand", "i8mm", "name", "target"),
    [
        ("Apple M1 (Virtual)", 0, "apple-m1-virtual", "apple-m1"),
        ("Apple M2", 1, "apple-m2", "apple-m2"),
        ("Apple M4 Max", 1, "apple-m4-max", "apple-m2"),
    ],
)
def test_host_is_an_apple_target_on_every_mac(brand, i8mm, name, target):
    features = from_sysctl(f"hw.optional.arm.FEAT_DotProd: 1\nhw.optional.arm.FEAT_I8MM: {i8mm}\n")
    processor = cpu.Processor(f"model name: {brand}\n")
    assert (processor.name, best_target(features, processor).name) == (name, target)


def test_a_cpu_has_the_same_name_on_windows_as_on_linux():
    brand = "12th Gen Intel(R) Core(TM) i7-1260P"
    on_linux = cpu.Processor(f"cpu family\t: 6\nmodel\t\t: 154\nmodel name\t: {brand}\n")
    on_windows = cpu.Processor(windows.cpuinfo(f"{brand}  ", "Intel64 Family 6 Model 154 Stepping 3"))
    assert on_windows.name == on_linux.name == "12th-gen-intel-core-i7-1260p-6-154"


def test_windows_threads_take_performance_cores_and_no_siblings():
    def core(speed, mask, group=0):
        return struct.pack("<2I2B20xHQH6x", 0, 48, 0, speed, 1, mask, group)

    def cache(level, size):
        return struct.pack("<2IB3xI40x", 2, 56, level, size)

    topology = core(0, 0b1) + cache(2, 1 << 21) + core(1, 0b110) + cache(3, 1 << 20) * 2 + core(1, 0b11, group=1)
    assert windows.cores(topology) == Cores((1, 64, 0, 2, 65), 2)
    assert windows.last_cache_bytes(topology) == 1 << 21


def test_a_worker_that_crashes_or_hangs_is_replaced():
    data = bytes(range(256)) * 5000  # more than a pipe holds, with the bytes that a text stream would change
    with Worker() as worker:
        first = worker.call(60, os.getpid)
        with pytest.raises(Crashed):
            worker.call(60, lambda: ctypes.memset(8, 0, 1))
        assert worker.call(60, os.getpid) != first
        with pytest.raises(TimeoutError):
            worker.call(0.1, time.sleep, 60)
        assert worker.call(60, bytes, data) == data


def test_a_pipe_carries_any_bytes_and_tells_silence_from_an_end():
    script = "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read(272)); sys.stdout.flush(); input(); exit('off')"
    pipe = links.Pipe([sys.executable, "-c", script], cpu.ARCH)
    try:
        message = links.ANSWER.pack(0, 256) + bytes(range(256))
        assert pipe.exchange(message, 60) == message
        with pytest.raises(ConnectionError, match="no answer"):
            pipe.exchange(b"", 0.1)
        for _ in range(2):
            with pytest.raises(ConnectionError, match="off"):
                pipe.exchange(b"\n", 60)
    finally:
        pipe.close()


def test_tuning_without_openmp_says_what_to_install(tmp_path):
    (tmp_path / "xgboost.py").write_text("class XGBoostError(ValueError): pass\nraise XGBoostError('no libomp.dylib')")
    code = """
        import sys
        sys.path.insert(0, sys.argv[1])
        sys.stderr = sys.stdout
        from tmac_codegen.cli import main
        print(main(["tune", "w2g128z:256x256"]))
    """
    message, status = python(code, tmp_path).splitlines()
    assert ("brew install libomp" in message, status) == (True, "1")


@pytest.mark.slow
def test_a_model_is_exported_twice_checked_and_loaded(tmp_path):
    write_gguf(model := tmp_path / "modèle un.gguf")
    out = tmp_path / "déjà vu"
    for _ in range(2):
        assert main(["export", str(model), "-o", str(out), "--weights"]) == 0
    assert main(["check", str(out)]) == 0
    layers, read = Library(out).load_model(out / "weights.safetensors"), tmac.read_model(model)
    assert len(layers) == 2
    for name, layer in layers.items():
        assert_right(layer, read[name])


@pytest.mark.slow
def test_a_saved_layer_replaces_an_earlier_file(tmp_path):
    layer, x = tmac.linear(weights()), np.ones(256)
    (path := tmp_path / "layer.safetensors").write_bytes(b"old")
    layer.save(path)
    library = Library(tmac.export("w2g128z:256x256", tmp_path / "out"))
    np.testing.assert_allclose(library.load(path)(x), layer(x), rtol=1e-5)


@pytest.mark.slow
def test_a_bundle_for_a_phone_is_exported(tmp_path):
    tmac.export("w2g128z:256x256", tmp_path, "neon", system="android")
    with (tmp_path / "libtmac.so").open("rb") as file:
        library = ELFFile(file)
        assert library.get_machine_arch() == "AArch64"
        assert library.get_section_by_name(".dynsym").get_symbol_by_name("tmac_matmul")


def test_run_gives_a_program_a_plug_in_that_this_system_loads():
    code = """if True:
        import ctypes, os, sys
        plugin = ctypes.CDLL(os.environ["LD_PRELOAD" if sys.platform == "linux" else "GGML_BACKEND_PATH"])
        print(sys.argv[1:], input(), plugin.ggml_backend_init())
        sys.exit(3)
    """
    command = sys.executable, "-m", "tmac_codegen", "run"
    done = subprocess.run(
        [*command, sys.executable, "-c", code, 'a "b"', ""], input="in", capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (3, """['a "b"', ''] in 0\n""")
    assert done.stderr.startswith("tmac: not used: it needs ggml as shared libraries")
    assert subprocess.run([*command, "no-such-program"], capture_output=True).returncode == 127


def test_a_program_ends_when_run_is_killed():
    code = "import time; print(flush=True); time.sleep(30); print('outlived')"
    command = sys.executable, "-m", "tmac_codegen", "run", sys.executable, "-c", code
    with subprocess.Popen(command, stdout=subprocess.PIPE) as started:
        assert started.stdout.readline()
        time.sleep(0.2)  # on Windows, the program joins its job just after it starts
        started.kill()
        assert not started.stdout.read()


@pytest.mark.parametrize(
    ("options", "expected"),
    [("", False), ("-ngl 0", False), ("--device MTL0", False), ("-dev none", True), ("--no-op-offload", True)],
)
def test_metal_keeps_prompts_unless_the_command_says_otherwise(options, expected):
    assert keeps_prompts_on_the_cpu(["llama-server", *options.split(), "-m", "none"], {}) == expected
