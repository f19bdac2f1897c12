"""A real model in a real llama.cpp is no further from its F16 self on our kernels than on stock's.

LLAMA_CPP names the folder that llama.cpp is installed or built in.
"""

import functools
import pydoc_data.topics
import sys

import numpy as np
import pytest
import smollm_gguf
from tools import attempt, example, path_from

import tmac_codegen as tmac
from tmac_codegen.llama_cpp.saved_logits import SavedLogits
from tmac_codegen.targets import TARGETS, find_target

pytestmark = pytest.mark.oracle

BOUND = 1.03
# All that llama-quantize makes for this model. Its rows are no multiple of Q1_0's block.
COMMONEST = "Q8_0", "Q4_K_M", "Q4_0"
OTHERS = """Q6_K Q5_K_M Q5_K_S Q5_1 Q5_0 Q4_K_S Q4_1 IQ4_NL IQ4_XS Q3_K_L Q3_K_M Q3_K_S Q2_K Q2_K_S TQ2_0 TQ1_0 Q2_0
    MXFP4_MOE IQ3_M IQ3_S IQ3_XS IQ3_XXS IQ2_M IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S""".split()  # noqa: SIM905
WINDOW, MOST_WINDOWS = 256, 24
TEXT = "\n".join(pydoc_data.topics.topics.values())
TMAC_RUN = sys.executable, "-m", "tmac_codegen", "run"


@pytest.fixture(scope="module")
def programs():
    return path_from("LLAMA_CPP").absolute() / "bin"


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("accuracy")


@pytest.fixture(scope="module")
def dense(scratch):
    making = example("random_gguf")
    shape = smollm_gguf.write(example("smollm").download(), scratch / "F16.gguf", making)
    making.write_importance(scratch / "importance.gguf", shape)
    return scratch / "F16.gguf"


@pytest.fixture(scope="module")
def logits(programs, scratch):
    def logits(model, window, batch, launcher=()):
        """Of the second half of a window. Each window is from another place in the text."""
        text, saved = scratch / "text", scratch / "logits"
        text.write_text(TEXT[len(TEXT) // MOST_WINDOWS * window :][: 20 * WINDOW], encoding="utf-8")
        options = f"-t 1 -c {WINDOW} -b {WINDOW} -ub {batch} --chunks 1 --no-warmup --device none".split()
        files = "-m", model, "-f", text, "--kl-divergence-base", saved
        done = attempt(*launcher, programs / "llama-perplexity", *files, *options)
        assert done.returncode == 0, done.stderr
        assert ("matrices run on" in done.stderr) == bool(launcher), done.stderr
        return SavedLogits.parse(saved.read_bytes())

    return logits


@pytest.fixture(scope="module")
def divergences(dense, logits):
    exact = functools.cache(lambda window: logits(dense, window, WINDOW))

    def divergences(model, window, launcher=()):
        """For each token. From 32 tokens at a time, a build with BLAS would leave its own kernels unused."""
        pairs = zip(*map(each_token, (exact(window), logits(model, window, 16, launcher))), strict=True)
        return [own.divergence_of(other) for own, other in pairs]

    return divergences


def each_token(saved):
    rows = zip(saved.scales[:, None], saved.levels[:, None], saved.constants[:, None], strict=True)
    return [SavedLogits(saved.tokens, *row) for row in rows]


@pytest.fixture(scope="module")
def quantize(programs, scratch):
    def quantize(source, name, mix, *options):
        importance = ["--imatrix", scratch / "importance.gguf"] * mix.startswith(("IQ", "Q2_K_S"))
        done = attempt(programs / "llama-quantize", *importance, *options, source, scratch / name, mix)
        if "invalid ftype" in done.stderr:
            pytest.skip(f"this llama.cpp has no {mix}")
        assert done.returncode == 0, done.stderr
        return scratch / name

    return quantize


@pytest.fixture(scope="module")
def mostly_iq4_nl(dense, quantize):
    """Most of this model's rows are no multiple of 256, so every IQ mix spends a minute on making them IQ4_NL.

    From this file it copies them. It would refuse any that it wanted in another type.
    """
    kept = [f"--tensor-type {name}=f16" for name in ("attn_v", "attn_output", "ffn_down")]
    return quantize(dense, "mostly.gguf", "IQ4_NL", *" ".join(kept).split(), "--token-embedding-type", "f16")


@pytest.fixture
def model(mix, quantize, request):
    path = quantize(request.getfixturevalue("mostly_iq4_nl" if mix.startswith("IQ") else "dense"), "model.gguf", mix)
    yield path
    path.unlink()


def launchers(model, folder):
    """By target. AVX2 has the coarsest roundings, so it is also tested on CPUs that have more."""
    found = {find_target("host").name: TMAC_RUN}
    if TARGETS["avx2"].runs_here and "avx2" not in found:
        tmac.export(tmac.read_model(model), folder, "avx2", ggml=True)
        found["avx2"] = *TMAC_RUN, "--bundle", folder
    return found


def ratio_of(ours, stock):
    """That of the means, and its standard error."""
    ratio = np.mean(ours) / np.mean(stock)
    return ratio, np.std(ours - ratio * np.array(stock)) / np.sqrt(len(stock)) / np.mean(stock)


@pytest.mark.parametrize("mix", [*COMMONEST, *(pytest.param(mix, marks=pytest.mark.slow) for mix in OTHERS)])
def test_a_model_is_as_close_to_f16_as_in_stock(mix, model, divergences, tmp_path):
    """Roundings that are equally fine still differ by chance, so text is added until chance can't change the answer."""
    stock, ratios = functools.cache(lambda window: divergences(model, window)), {}
    for target, launcher in launchers(model, tmp_path).items():
        ours, theirs = [], []
        for window in range(MOST_WINDOWS):
            ours += divergences(model, window, launcher)
            theirs += stock(window)
            ratios[target], error = ratio_of(ours, theirs)
            if ratios[target] + 2 * error < BOUND or ratios[target] - 4 * error > BOUND:
                break
        figures = f"{np.mean(ours):.4g} against {np.mean(theirs):.4g}, or {ratios[target]:.3f} ± {error:.3f}"
        print(f"{mix} on {target}: {figures} times stock's, over {len(ours)} tokens")
    assert max(ratios.values()) <= BOUND, ratios
