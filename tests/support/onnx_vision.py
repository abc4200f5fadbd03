"""Tiny vision models as a folder with an ONNX file, which is built without `transformers`."""

import json

import numpy as np
from onnx import TensorProto, helper, numpy_helper, save


def model_file(path, shape=(1, 3, 16, 16), outputs=None, input_encoding=None):
    """Each output is a linear function of the channels' means. `outputs` has their shapes."""
    random = np.random.default_rng(0)
    nodes, weights, results = [], {}, []
    pixels = "pixel_values"
    if input_encoding:
        weights["scale"], weights["zero_point"] = input_encoding
        nodes.append(helper.make_node("QuantizeLinear", [pixels, "scale", "zero_point"], ["integers"]))
        nodes.append(helper.make_node("DequantizeLinear", ["integers", "scale", "zero_point"], [pixels := "reals"]))
    nodes.append(helper.make_node("GlobalAveragePool", [pixels], ["pooled"]))
    nodes.append(helper.make_node("Flatten", ["pooled"], ["means"]))
    for name, sizes in (outputs or {"logits": (1, 4)}).items():
        weights[f"{name}.weight"] = random.normal(0, 3, (3, np.prod(sizes))).astype(np.float32)
        weights[f"{name}.shape"] = np.array(sizes)
        nodes.append(helper.make_node("MatMul", ["means", f"{name}.weight"], [f"{name}.flat"]))
        nodes.append(helper.make_node("Reshape", [f"{name}.flat", f"{name}.shape"], [name]))
        results.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, sizes))
    given = helper.make_tensor_value_info("pixel_values", TensorProto.FLOAT, shape)
    constants = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "model", [given], results, constants)
    path.parent.mkdir(parents=True, exist_ok=True)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)
    return path


def model_folder(folder, processor, architecture="ViTForImageClassification", config=None, **graph):
    model_file(folder / "model.onnx", **graph)
    (folder / "config.json").write_text(json.dumps({"architectures": [architecture], **(config or {})}))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder
