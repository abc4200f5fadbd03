"""Each head's steps as a graph give its own answer, for random outputs of a network."""

import numpy as np
import pytest
import safetensors.numpy

from inlay.graph.expressions import HostGraph
from inlay.graph.tensors import TensorSpec
from inlay.load.media.preprocessing import Preprocessing
from inlay.models.tokenizer.encoder import EncoderTokenizer
from inlay.tasklib.modalities.photos.encoder import PhotoEncoder
from inlay.tasklib.modalities.text.encoder import TEXT_INPUTS, TextEncoder, TextSettings
from inlay.tasklib.prediction.in_graph import task_graphs
from inlay.tasklib.prediction.labels import Labels
from inlay.tasks.image_features import Features
from inlay.tasks.object_detection.queries import Queries
from inlay.tasks.object_detection.ssd import Ssd
from inlay.tasks.object_detection.yolo import Yolo
from inlay.tasks.reranking import Ranks
from inlay.tasks.semantic_segmentation.segments import Segments
from inlay.tasks.text_embedding.pooling import Pooling, Step
from inlay.tasks.token_classification import Entities
from tests.support.task_graphs import as_inputs, assert_same_answer, give, session_of
from tests.support.text_models import tokenizer_of

NAMES = ("a", "b", "猫")
SIZE = 48, 32
LENGTH = 24
TOKENIZER = tokenizer_of("WordPiece")
TEXTS = ["the film is good, new york is a river", "", "paris", "xyz 東京 bad film the 12 ab"]


def photo_encoder(resize="pad"):
    return PhotoEncoder({"graph": [TensorSpec("x", "float32", (1, 3, *SIZE[::-1]))]}, Preprocessing(resize=resize))


def text_encoder(texts=1, finds_words=False, **settings):
    return TextEncoder(
        {"graph": [TensorSpec(name, "int32", (1, LENGTH)) for name in TEXT_INPUTS]},
        EncoderTokenizer(TOKENIZER.to_str(), "the tokenizer"),
        TextSettings(padding_token=4, vocab_size=TOKENIZER.get_vocab_size(), **settings),
        texts_per_item=range(texts, texts + 1),
        finds_words=finds_words,
    )


def in_graph(encoder, head, outputs):
    """The graph takes the network's outputs beside the item, and gives its inputs beside the answer."""
    host = HostGraph()

    def stand_aside(inputs):
        for name in inputs.keys() & set(TEXT_INPUTS):
            give(host, name, inputs[name], 2)
        return as_inputs(host, outputs)

    (task,) = task_graphs(encoder, head, None)
    task.write(host, stand_aside)
    return session_of(host)


def answers(head, draw, encoder=None, items=None):
    """Inlay's answers, each of which the graph has given too. `draw` makes up the network's outputs."""
    random = np.random.default_rng(0)
    encoder = encoder or photo_encoder()
    if items is None:
        items = [np.zeros((*size, 3), np.uint8) for size in [(32, 48), (64, 96), (45, 31), (70, 211), (9, 9)]]
    run = in_graph(encoder, head, draw(random))
    found = []
    for item in items * 2:
        outputs = draw(random)
        held, encoded = encoder.held_and_encoded(item, "graph")
        ours = run(**held, **outputs)
        found.append(head.answer(encoded, head.read(encoded.arrays, outputs)))
        assert_same_answer(ours, found[-1], TOKENIZER.encode(encoded.text).offsets)
        for name in encoded.arrays.keys() & set(TEXT_INPUTS):
            np.testing.assert_array_equal(ours[name], encoded.arrays[name], strict=True)
    return found


def normal(*shape, scale=1.0):
    return lambda random: {"y": (scale * random.normal(size=shape)).astype(np.float32)}


@pytest.mark.parametrize("count", [1, 3, 9])
@pytest.mark.parametrize(
    "settings", [{"activation": name} for name in ("softmax", "sigmoid", "none")] + [{"is_activated": True}], ids=str
)
def test_labels(settings, count):
    """Whole numbers give ties, as a quantized model's outputs do."""
    head = Labels(**{"output": "y", "labels": tuple("abcdefghi"[:count]), "activation": "softmax"} | settings)
    answers(head, lambda random: {"y": random.integers(-2, 3, (1, count)).astype(np.float32)})


@pytest.mark.parametrize("shape", [(1, 6), (1, 5, 6), (1, 6, 2, 3)])
def test_a_photos_features(shape):
    answers(Features(output="y"), normal(*shape))


def yolo(layout, **settings):
    defaults = {"has_rows_last": False, "units": "pixels", "most_iou": 0.45, "most_boxes": 12, "least_score": 0.25}
    return Yolo(labels=NAMES, layout=layout, output="y", size=SIZE, **defaults | settings)


def yolo_rows(random, layout, extra=0):
    """Boxes that overlap, with many equal scores. Some photos have none."""
    centres = random.uniform(0, SIZE, (60, 2))
    sizes = random.uniform(12, 30, (60, 2))
    scores = random.integers(0, 9, (60, 4)) / 8 * random.choice([0.1, 1, 1])
    columns = {
        "yolov8": [centres, sizes, scores[:, 1:]],
        "yolov5": [centres, sizes, scores],
        "end-to-end": [centres - sizes / 2, centres + sizes / 2, scores[:, :1], random.integers(0, 3, (60, 1))],
    }
    return np.hstack([*columns[layout], random.normal(size=(60, extra))]).astype(np.float32)[None]


@pytest.mark.parametrize(("layout", "most_iou"), [("yolov8", 0.45), ("yolov5", 0.2), ("end-to-end", 1)])
def test_yolos_boxes(layout, most_iou):
    found = answers(yolo(layout, most_iou=most_iou), lambda random: {"y": yolo_rows(random, layout)})
    assert {0, 12} <= {len(answer["boxes"]) for answer in found}


def test_yolos_boxes_in_columns_and_fractions():
    def draw(random):
        rows = yolo_rows(random, "yolov8")
        rows[..., :4] /= SIZE * 2
        return {"y": rows.swapaxes(1, 2).copy()}

    found = answers(yolo("yolov8", has_rows_last=True, units="fractions", most_boxes=300), draw)
    assert 12 < max(len(answer["boxes"]) for answer in found) < 50


@pytest.mark.parametrize("numbers", [2, 3])
def test_yolos_keypoints(numbers):
    answers(yolo("yolov8", keypoints=(2, numbers)), lambda random: {"y": yolo_rows(random, "yolov8", 2 * numbers)})


@pytest.mark.parametrize("has_channels_last", [False, True])
def test_yolos_masks_of_which_the_empty_ones_are_left_out(has_channels_last):
    def draw(random):
        prototypes = random.normal(size=(1, 2, 4, 6)).astype(np.float32) + 2
        if has_channels_last:
            prototypes = np.moveaxis(prototypes, 1, -1).copy()
        return {"y": yolo_rows(random, "yolov8", 2), "p": prototypes}

    found = answers(yolo("yolov8", prototypes="p", has_channels_last=has_channels_last), draw)
    assert any(0 < len(answer["boxes"]) < 12 for answer in found)


def test_an_ssds_boxes_up_to_its_count():
    def draw(random):
        outputs = {
            "b": np.sort(random.uniform(-0.1, 1.1, (1, 8, 4))),
            "c": random.integers(0, 3, (1, 8)),
            "s": random.uniform(size=(1, 8)),
            "n": random.integers(0, 9, 1),
        }
        return {name: array.astype(np.float32) for name, array in outputs.items()}

    found = answers(Ssd(labels=NAMES, boxes="b", classes="c", scores="s", count="n"), draw)
    assert any(answer["boxes"] for answer in found)


@pytest.mark.parametrize("resize", ["pad", "stretch"])
@pytest.mark.parametrize(("has_no_object", "most_boxes"), [(True, None), (False, 7)])
def test_the_boxes_of_queries(has_no_object, most_boxes, resize):
    def draw(random):
        logits = normal(1, 10, 3 + has_no_object, scale=3)(random)
        return logits | {"b": random.uniform(size=(1, 10, 4)).astype(np.float32)}

    head = Queries(labels=NAMES, logits="y", boxes="b", has_no_object=has_no_object, most_boxes=most_boxes)
    assert any(answer["boxes"] for answer in answers(head, draw, photo_encoder(resize)))


@pytest.mark.parametrize("resize", ["pad", "crop"])
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((1, 3, 8, 12), {}),
        ((1, 32, 48, 3), {"has_channels_last": True}),
        ((1, 8, 12), {"threshold": 0.5}),
        ((1, 8, 12), {"gives_indices": True}),
    ],
    ids=str,
)
def test_segments(shape, settings, resize):
    head = Segments(**{"output": "y", "labels": NAMES, "gives_indices": False, "has_channels_last": False} | settings)
    draw = normal(*shape)
    if head.gives_indices:
        draw = lambda random: {"y": random.integers(0, 3, shape)}  # noqa: E731
    answers(head, draw, photo_encoder(resize))


@pytest.mark.parametrize("prompt", ["", "the query is "])
def test_every_way_to_pool_with_and_without_a_prompt(prompt):
    head = Pooling(output="y", modes=("cls", "lasttoken", "max", "weightedmean", "mean", "mean_sqrt_len_tokens"))
    answers(head, normal(1, LENGTH, 4), text_encoder(prefix=prompt, pools_prompt=False), TEXTS)


@pytest.mark.parametrize("activation", ["Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU"])
def test_the_modules_after_the_pooling(activation):
    steps = [
        Step(kind="Dense", activation=activation, residual=True),
        Step(kind="LayerNorm"),
        Step(kind="Dense", residual=True),
        Step(kind="Normalize"),
    ]
    shapes = {"0.linear.weight": (6, 4), "0.linear.bias": 6, "0.residual.weight": (6, 4), "2.linear.weight": (6, 6)}
    shapes |= {"1.norm.weight": 6, "1.norm.bias": 6}
    random = np.random.default_rng(0)
    weights = {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    head = Pooling(output="y", modes=(), steps=tuple(steps), dimensions=5)
    head.load_files({"dense.safetensors": safetensors.numpy.save(weights)})
    answers(head, normal(1, 4), text_encoder(), TEXTS)


@pytest.mark.parametrize("gives_type_ids", [False, True])
def test_a_pairs_score(gives_type_ids):
    encoder = text_encoder(texts=2, gives_type_ids=gives_type_ids)
    answers(Ranks(output="y", is_squashed=gives_type_ids), normal(1, 1), encoder, [("query", text) for text in TEXTS])


@pytest.mark.parametrize(
    "labels", [("O", "B-LOC", "I-LOC", "I-PER"), ("O", "B-X", "I-X", "E-X", "S-X"), ("O", "LOC", "PER")], ids=str
)
def test_entities(labels):
    head = Entities(output="y", labels=labels)
    found = answers(head, normal(1, LENGTH, len(labels)), text_encoder(finds_words=True), TEXTS * 3)
    texts = [entity["text"] for answer in found for entity in answer["entities"]]
    assert any(" " in text for text in texts)


def test_padding_that_a_tokenizer_has_added_is_not_read_as_text():
    outputs = normal(1, LENGTH, 4)(np.random.default_rng(0))
    run = in_graph(text_encoder(), Pooling(output="y", modes=("mean",)), outputs)
    ids = TOKENIZER.encode("paris [PAD] film").ids
    padded = run(token_ids=np.array([ids + [4] * LENGTH]), **outputs)
    assert padded["attention_mask"].sum() == len(ids)
    np.testing.assert_allclose(padded["embedding"], outputs["y"][0, : len(ids)].mean(axis=0), atol=1e-6)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"token_ids": np.ones((1, LENGTH + 1), np.int64)}, "from 1 to 24 tokens"),
        ({"token_ids": np.ones((1, 0), np.int64)}, "from 1 to 24 tokens"),
        ({"token_ids": np.array([[1, 9999]])}, "has no embedding"),
        ({"type_ids": np.array([[0]])}, "not as many type_ids as tokens"),
        ({"y": np.float32([[np.inf]])}, "infinite or NaN"),
    ],
)
def test_what_would_give_a_wrong_answer_fails_with_its_cause(change, cause):
    inputs = {"token_ids": np.array([[1, 2]]), "type_ids": np.array([[0, 1]]), "y": np.float32([[1]])}
    run = in_graph(text_encoder(texts=2), Ranks(output="y", is_squashed=False), {"y": inputs["y"]})
    assert run(**inputs)["score"] == 1
    with pytest.raises(Exception, match=cause):
        run(**inputs | change)
