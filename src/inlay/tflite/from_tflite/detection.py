"""TFLite_Detection_PostProcess in ONNX's operators, for a chip whose host has no kernel for it."""

import numpy as np
import onnx_ir as ir

from inlay.graph.values import POSTPROCESSES
from inlay.tflite.detection import DetectionOptions
from inlay.tflite.reader import Reader, Translated


def detection(reader: Reader) -> Translated:
    options = DetectionOptions.of(reader.operator)
    if options is None or options.max_classes_per_detection != 1:
        raise NotImplementedError("it gives several classes for a box")
    encoded, scores, anchors = (reader.operand(index) for index in range(3))
    anchor_count, scored_classes = reader.shape(1)[1:]
    graph = reader.builder.graph
    nodes_before = len(graph)

    boxes = _decoded(reader, encoded, anchors, options)
    # The first class is the background, if there is one more than the options name.
    scores = reader.op("Slice", scores, [scored_classes - options.num_classes], [scored_classes], [2])
    scores = reader.op("Reshape", scores, [anchor_count, options.num_classes])
    chosen_anchors, classes = _suppressed(reader, boxes, scores, options)

    places = reader.op("Add", reader.op("Mul", chosen_anchors, [options.num_classes]), classes)
    chosen_scores = reader.op("Gather", reader.op("Reshape", scores, [-1]), places)
    count = reader.op("Min", reader.op("Shape", places), [options.rows])
    best_scores, best = reader.multi_op("TopK", 2, chosen_scores, count)
    best_boxes = reader.op("Gather", boxes, reader.op("Gather", chosen_anchors, best))
    best_classes = reader.op("Cast", reader.op("Gather", classes, best), to=ir.DataType.FLOAT)
    results = [
        _filled_up(reader, best_boxes, [1, options.rows, 4]),
        _filled_up(reader, best_classes, [1, options.rows]),
        _filled_up(reader, best_scores, [1, options.rows]),
        reader.op("Cast", reader.op("Reshape", count, [1]), to=ir.DataType.FLOAT),
    ]
    for node in graph[nodes_before:]:
        node.meta[POSTPROCESSES] = True
    return Translated(results)


def _decoded(reader: Reader, encoded: ir.Value, anchors: ir.Value, options: DetectionOptions) -> ir.Value:
    """Each anchor's top, left, bottom and right. An anchor is a centre and a size, with y before x."""
    encoded = reader.op("Squeeze", encoded, [0])

    def columns(matrix: ir.Value, first: int) -> ir.Value:
        return reader.op("Slice", matrix, [first], [first + 2], [1])

    shifts = reader.op("Div", columns(encoded, 0), np.array([options.y_scale, options.x_scale], np.float32))
    log_zooms = reader.op("Div", columns(encoded, 2), np.array([options.h_scale, options.w_scale], np.float32))
    anchor_sizes = columns(anchors, 2)
    centres = reader.op("Add", reader.op("Mul", shifts, anchor_sizes), columns(anchors, 0))
    halves = reader.op("Mul", reader.op("Mul", reader.op("Exp", log_zooms), 0.5), anchor_sizes)
    return reader.op("Concat", reader.op("Sub", centres, halves), reader.op("Add", centres, halves), axis=1)


def _suppressed(
    reader: Reader, boxes: ir.Value, scores: ir.Value, options: DetectionOptions
) -> tuple[ir.Value, ir.Value]:
    """The anchor and the class of each detection that is left."""
    if options.use_regular_nms:
        competing = scores
        most_of_a_class = options.detections_per_class
    else:
        competing = reader.op("ReduceMax", scores, [1])
        most_of_a_class = options.max_detections
    by_class = reader.op("Unsqueeze", reader.op("Transpose", competing, perm=[1, 0]), [0])
    # TFLite keeps a score that equals the threshold, and ONNX does not.
    least_score = float(np.nextafter(np.float32(options.nms_score_threshold), np.float32(-np.inf)))
    limits = [most_of_a_class], np.array([options.nms_iou_threshold], np.float32), np.array([least_score], np.float32)
    selected = reader.op("NonMaxSuppression", reader.op("Unsqueeze", boxes, [0]), by_class, *limits)

    anchors = reader.op("Gather", selected, np.array(2), axis=1)
    if options.use_regular_nms:
        return anchors, reader.op("Gather", selected, np.array(1), axis=1)
    best_classes = reader.op("ArgMax", scores, axis=1, keepdims=0)
    return anchors, reader.op("Gather", best_classes, anchors)


def _filled_up(reader: Reader, rows: ir.Value, shape: list[int]) -> ir.Value:
    """The rows, with zeros after them to make up the result's fixed shape."""
    padded = reader.op("Concat", rows, np.zeros(shape[1:], np.float32), axis=0)
    return reader.op("Reshape", reader.op("Slice", padded, [0], [shape[1]], [0]), shape)
