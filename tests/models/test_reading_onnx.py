import sys

import numpy as np
import onnx
import pytest
from model_files import check_layer, known, onnx_operands, write_onnx

from tmac_codegen import TmacError
from tmac_codegen.models import read_model


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("external", [False, True])
def test_packed_zero_points_a_padded_group_and_a_bias(tmp_path, bits, external):
    layer = known(bits, 64, outputs=70, shuffle=external)
    operands = onnx_operands(layer) | {"bias": np.arange(70, dtype=np.float32), "table": np.ones((5, 3), np.float16)}
    operands["g_idx"] = layer.group_of_input.astype(np.int32)
    model = read_model(write_onnx(tmp_path / "m.onnx", layer, operands, external))
    check_layer(model, "B", layer.dense, f"w{bits}g64z-f32")
    np.testing.assert_array_equal(model.bias("B"), operands["bias"])
    assert {name: left.nbytes for name, left in model.uncovered.items()} == {"table": 30}


@pytest.mark.parametrize(("zeros", "kind"), [(None, ""), ([1.5], ""), ([1, 2], "z"), ([1, 1.5], "r"), ([0, 4], "r")])
def test_absent_and_real_zero_points(tmp_path, zeros, kind):
    layer = known(2, 32, zero=2)
    operands = onnx_operands(layer)
    del operands["zeros"]
    if zeros:
        layer.zeros = operands["zeros"] = np.resize(np.float32(zeros), layer.zeros.shape)
    check_layer(read_model(write_onnx(tmp_path / "m.onnx", layer, operands)), "B", layer.dense, f"w2g32{kind}-f32")


def test_layers_inside_branches_are_found_once(tmp_path):
    layer = known(4, 32)
    file = write_onnx(tmp_path / "m.onnx", layer, onnx_operands(layer))
    proto = onnx.load(file)
    branch = onnx.helper.make_graph(proto.graph.node, "branch", [], proto.graph.output)
    proto.graph.node[0].CopyFrom(onnx.helper.make_node("If", ["cached"], ["z"], then_branch=branch, else_branch=branch))
    onnx.save(proto, file)
    model = read_model(file)
    assert list(model) == ["B"]
    check_layer(model, "B", layer.dense)


def test_errors(tmp_path, monkeypatch):
    layer = known(4, 32)
    with pytest.raises(TmacError, match=r"m\.onnx: tensor 'B': .*attributes need"):
        read_model(write_onnx(tmp_path / "m.onnx", layer, onnx_operands(layer), K=1 << 50))
    file = write_onnx(tmp_path / "m.onnx", layer, onnx_operands(layer), external=True)
    (tmp_path / "weights.data").write_bytes(b"short")
    with pytest.raises(TmacError, match=r"'B'.*weights\.data.*truncated"):
        read_model(file)
    file.write_bytes(file.read_bytes().replace(b"weights.data", b"../else.data"))
    with pytest.raises(TmacError, match="outside its folder"):
        read_model(file)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(TmacError, match="pip install onnx"):
        read_model(file)
