"""Tiny tokenizers and ONNX text models, made with no `transformers`."""

import json
import string

import numpy as np
import onnx
import tokenizers
from onnx import TensorProto, helper, numpy_helper
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from inlay.load.recipe import Recipe
from tests.support.published_models import TARGET

WORDS = ["the", "The", "film", "Film", "is", "good", "bad", "paris", "new", "york", "river", "query", "東京", "12"]
CHARACTERS = string.ascii_letters + string.digits + string.punctuation + "éÉ東京"
MARKERS = ["<s>", "<pad>", "</s>", "<unk>", "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<mask>", "<|endoftext|>"]
WIDTH = 16


def _merged(alphabet, words):
    """A BPE in which each word is one token."""
    tokens = [*MARKERS, *alphabet]
    merges = []
    for word in words:
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens:
                tokens.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    return {token: number for number, token in enumerate(tokens)}, merges


def tokenizer_of(kind):
    """As an earlier release of the library might have saved it, with parts that today's classes replace."""
    if kind == "WordPiece":
        tokens = dict.fromkeys([*MARKERS, *CHARACTERS, *WORDS, *(f"##{character}" for character in CHARACTERS)])
        made = tokenizers.Tokenizer(models.WordPiece(dict(zip(tokens, range(999), strict=False)), unk_token="[UNK]"))
        made.normalizer = normalizers.BertNormalizer(lowercase=True)
        made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif kind == "byte-level BPE":
        words = ["the", "Ġthe", "Ġfilm", "Ġis", "Ġparis", "ĠĠ", "ĊĊ", "12", "Ġ12", "--", "'s"]
        alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"{letter}</w>" for letter in string.ascii_letters)]
        made = tokenizers.Tokenizer(models.BPE(*_merged(alphabet, words)))
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        made.decoder = decoders.ByteLevel()
    elif kind == "BPE":
        alphabet = ["▁", *CHARACTERS, *(f"<0x{byte:02X}>" for byte in range(256))]
        vocabulary = _merged(alphabet, ["▁▁", *(f"▁{word}" for word in WORDS)])
        made = tokenizers.Tokenizer(models.BPE(*vocabulary, unk_token="<unk>", byte_fallback=True))
        made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        pieces = dict.fromkeys(["▁", *CHARACTERS, *WORDS, *(f"▁{word}" for word in WORDS)])
        scored = [(marker, 0.0) for marker in MARKERS] + [(piece, -2 - at / 64) for at, piece in enumerate(pieces)]
        made = tokenizers.Tokenizer(models.Unigram(scored, unk_id=3))
        made.normalizer = normalizers.NFKC()
        made.pre_tokenizer = pre_tokenizers.Metaspace()
    made.add_special_tokens(["<s>", "</s>", "[CLS]", "[SEP]"])
    made.add_tokens(["Added"])
    made.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 6), ("[SEP]", 7)]
    )
    return made


def write_files(folder, documents):
    for name, document in documents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(document))
    return folder


def write_graph(folder, output="last_hidden_state", table=None):
    """Each token's row of the table, and another row for its type. An output named "scores" is their sum, as logits."""
    random = np.random.default_rng(0)
    if table is None:
        table = random.normal(size=(512, WIDTH))
    width = table.shape[1]
    constants = {
        "table": table.astype(np.float32),
        "types": np.stack([np.zeros(width), random.normal(size=width)]).astype(np.float32),
        "last": np.array([2]),
        "tokens": np.array([1]),
    }
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["rows"]),
        helper.make_node("Gather", ["types", "token_type_ids"], ["type_rows"]),
        helper.make_node("Add", ["rows", "type_rows"], ["states"]),
        helper.make_node("Cast", ["attention_mask"], ["mask"], to=TensorProto.FLOAT),
        helper.make_node("Unsqueeze", ["mask", "last"], ["column"]),
        helper.make_node("Mul", ["states", "column"], [output]),
    ]
    shape = [1, "sequence", width]
    if output == "scores":
        nodes.append(helper.make_node("ReduceSum", [output, "tokens"], ["logits"], keepdims=0))
        output, shape = "logits", [1, width]
    names = ("input_ids", "attention_mask", "token_type_ids")
    graph = helper.make_graph(
        nodes,
        "text",
        [helper.make_tensor_value_info(name, TensorProto.INT64, [1, "sequence"]) for name in names],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, shape)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), folder / "model.onnx"
    )
    return folder


def write_model(folder, architecture="BertModel", settings=(), config=(), **graph):
    documents = {
        "config.json": {"architectures": [architecture], "model_type": "bert", "vocab_size": 512, **dict(config)},
        "tokenizer.json": json.loads(tokenizer_of("WordPiece").to_str()),
        "tokenizer_config.json": {"model_max_length": 16, **dict(settings)},
    }
    return write_graph(write_files(folder, documents), **graph)


def write_modules(folder, **model_config):
    """What makes the model one of sentence-transformers', which pools by the mean."""
    modules = [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
        {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ]
    documents = {
        "modules.json": modules,
        "1_Pooling/config.json": {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": True},
        "config_sentence_transformers.json": model_config,
    }
    return write_files(folder, documents)


def read(task, folder, **options):
    """The model's program, encoder and head, as a build has them before it places anything."""
    recipe = Recipe(model=(str(folder),), target=TARGET, task=task.name, **options)
    tools = task.tools()
    program = tools.read(tools.match(recipe), recipe)
    encoder = task.model_reader().encoder(program)
    return program, encoder, program.components[0].measure
