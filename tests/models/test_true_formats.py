"""GGUF tensors that need fewer bits or scales than their type has."""

import numpy as np
import pytest
from model_files import check_layer, random_blocks, write_gguf
from wide_blocks import CASES, OUTPUTS, wide_blocks

import tmac_codegen as tmac
from tmac_codegen.models import true_formats
from tmac_codegen.models.ggml_blocks import split
from tmac_codegen.models.ggml_types import TYPES
from tmac_codegen.planning.selection import select
from tmac_codegen.targets import find_target


@pytest.mark.parametrize(("type_name", "name", "inputs", "found"), CASES)
def test_the_true_format_has_the_same_values(type_name, name, inputs, found, tmp_path):
    tensor = TYPES[type_name].id, (OUTPUTS, inputs), wide_blocks(type_name, name, inputs)
    model = tmac.read_model(write_gguf(tmp_path / "model.gguf", {"up.weight": tensor}))
    assert model.layers["up.weight"].format == TYPES[type_name].format
    check_layer(model.in_true_formats(), "up.weight", model["up.weight"].dequantize(), found)


@pytest.mark.parametrize("type_name", true_formats.WIDE_TYPES)
def test_an_ordinary_tensor_is_given_up_at_its_first_row(type_name, monkeypatch):
    counts = []
    monkeypatch.setattr(true_formats, "split", lambda kind, blocks: counts.append(len(blocks)) or split(kind, blocks))
    assert true_formats.true_format(type_name, random_blocks(type_name, 64, 256)) is None
    assert set(counts) == {256 // 32}


def test_a_stack_of_experts_has_one_format_which_its_last_block_can_widen(tmp_path):
    blocks = wide_blocks("Q4_0", "w2g128", 256, 64)
    blocks[-1, -1] = 0x8B  # the value 3
    file = write_gguf(tmp_path / "model.gguf", {"up.weight": (2, (2, 32, 256), blocks)})
    assert [str(layer.format) for layer in tmac.read_model(file).in_true_formats().layers.values()] == ["w3g128"] * 2


def test_tune_and_export_see_the_true_format_with_and_without_a_factor(tmp_path):
    tensors = {"up.weight": (2, (OUTPUTS, 256), wide_blocks("Q4_0", "w2g128z", 256)), "up.scale": np.float32([0.3])}
    model = tmac.read_model(write_gguf(tmp_path / "model.gguf", tensors))
    selection = select(model, [find_target("host")])
    assert {str(workload.format) for workload in selection.layers} == {"w2g128z-f32", "w2g128z"}
    assert {str(workload.format) for workload in selection.wider} == {"w4g32"}
    check_layer(selection.models[0][0], "up.weight", model["up.weight"].dequantize(), "w2g128z-f32")
