"""Run a task's steps as a graph, and hold its outputs to an answer of Inlay's."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from inlay.graph.expressions import Expr
from inlay.tasklib.prediction.masks import decoded, polygon


def session_of(host):
    """It must be a valid model of standard operators."""
    proto = ir.to_proto(ir.Model(host.body, ir_version=10))
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""}
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = ort.InferenceSession(proto.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return lambda **inputs: dict(zip(names, session.run(names, inputs), strict=True))


def as_inputs(host, arrays):
    """Inputs of the graph that stand for a network's outputs."""
    return {name: host.input(name, array.dtype, array.shape, "") for name, array in arrays.items()}


def give(host, name, tensor: Expr, rank):
    host.output(name, tensor, [f"{name}{axis}" for axis in range(rank)], "")


def assert_same_answer(outputs, answer, offsets=(), rounding=0):
    """`outputs` are those of a task's graph, by name. `offsets` are the tokens', for the entities of a text.

    `rounding` is how far the two networks' own numbers may differ, as a share of the largest.
    """

    def assert_close(name, expected, tolerance):
        expected = np.reshape(expected, outputs[name].shape)
        tolerance += rounding * np.abs(expected).max(initial=0)
        np.testing.assert_allclose(outputs[name], expected, rtol=1e-5, atol=tolerance)

    def assert_column(name, rows, key, tolerance=1e-6):
        assert_close(name, [row[key] for row in rows], tolerance)

    if "embedding" in answer:
        assert_close("embedding", answer["embedding"], 1e-5)
        return
    lists = [answer[key] for key in ("top", "boxes", "segments", "entities") if key in answer]
    if not lists:
        assert_close("score", answer["score"], 0)
        assert_close("logit", answer["logit"], 0)
        return
    (rows,) = lists
    assert outputs["labels"].tolist() == [row["label"] for row in rows]
    if "segments" in answer:
        _assert_same_segments(outputs, rows)
        return
    assert_column("scores", rows, "score")
    if "entities" in answer:
        spans = [(offsets[first][0], offsets[after - 1][1]) for first, after in outputs["spans"]]
        assert spans == [(row["start"], row["end"]) for row in rows]
    if "boxes" in answer:
        assert_column("boxes", rows, "box", 1e-3)
        for row in rows:
            assert ("keypoints" in outputs, "masks" in outputs) == ("keypoints" in row, "mask" in row)
    if "keypoints" in outputs:
        assert_column("keypoints", rows, "keypoints", 1e-3)
    if "masks" in outputs:
        _assert_same_outlines(outputs, rows)


def _assert_same_segments(outputs, rows):
    """A pixel whose two best scores are equal but for rounding may go to either."""
    is_seen = np.zeros(outputs["label_map"].shape, bool)
    for index, share, row in zip(outputs["label_ids"], outputs["shares"], rows, strict=True):
        mask = decoded(row["mask"])
        is_seen |= mask
        assert np.mean(mask != (outputs["label_map"] == index)) <= 2e-4
        assert share == pytest.approx(row["share"], abs=2e-4)
    np.testing.assert_array_equal(outputs["label_map"] != -1, is_seen)


def _assert_same_outlines(outputs, rows):
    corner, opposite = outputs["mask_region"].reshape(2, 2)
    for mask, row in zip(outputs["masks"], rows, strict=True):
        outline = polygon(mask) / mask.shape[::-1] * (opposite - corner) + corner
        expected = np.array(row["mask"])
        np.testing.assert_allclose(outline.clip(0, expected.max(axis=0)), expected, atol=0.011)
