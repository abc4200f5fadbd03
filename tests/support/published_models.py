"""Tiny random models, saved as their own libraries save them, and photos for them."""

import json
import string

import numpy as np
import pytest
from PIL import Image

import inlay

TARGET = "snapdragon-x-elite"
WORDS = "the of and a in is it to was for that with not good bad film paris london river ##s ##ed ##ing"
TRANSFORMER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


def libraries():
    pytest.importorskip("onnxscript")
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch, pytest.importorskip("transformers")


def build(model, output, **options):
    return inlay.build(model, target=TARGET, output=output, **options)


def labels(*names):
    return {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}


def photo(seed, size=(61, 47)):
    """Patches of colour, which differ enough for a random model to tell photos apart."""
    random = np.random.default_rng(seed)
    patches = random.integers(0, 128, (4, 4, 3)) + random.integers(0, 128, 3)
    return Image.fromarray(patches.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def photos(folder, count=12, first_seed=0):
    folder.mkdir(parents=True)
    for number in range(count):
        photo(first_seed + number, (61, 47) if number % 2 else (50, 70)).save(folder / f"{number}.png")
    return folder


def tokenizer():
    _, transformers = libraries()
    characters = string.ascii_lowercase + string.digits
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *characters, *WORDS.split()]
    tokens = dict.fromkeys([*tokens, *(f"##{each}" for each in characters)])
    return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}, model_max_length=48)


def bert(folder, kind="BertModel", **settings):
    _, transformers = libraries()
    words = tokenizer()
    sizes = {"vocab_size": len(words), "max_position_embeddings": 64, "initializer_range": 0.3}
    getattr(transformers, kind)(transformers.BertConfig(**TRANSFORMER, **sizes, **settings)).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def sentence_transformer(folder):
    """With two ways of pooling, a dense layer and a normalization."""
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    encoder = modules.Transformer(str(bert(folder.with_name("encoder"))), max_seq_length=48)
    steps = [encoder, modules.Pooling(32, ("max", "mean")), modules.Dense(64, 24), modules.Normalize()]
    library.SentenceTransformer(modules=steps, device="cpu").save(str(folder), create_model_card=False)
    return folder


def _resnet(transformers, **settings):
    return transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1, 1, 1, 1], **settings)


def _vision_models(t):
    """By name: the class, its config, and its image processor."""
    classes = labels("ant", "bee", "cat", "dog")
    square = {"height": 32, "width": 32}
    text = {**TRANSFORMER, "vocab_size": 200, "max_position_embeddings": 48, "bos_token_id": 2, "eos_token_id": 3}
    return {
        "vit": lambda: (
            t.ViTForImageClassification,
            t.ViTConfig(**TRANSFORMER, image_size=32, patch_size=8, initializer_range=0.3, **classes),
            t.ViTImageProcessorPil(size=square),
        ),
        "convnext": lambda: (
            t.ConvNextForImageClassification,
            t.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], initializer_range=0.3, **classes),
            t.ConvNextImageProcessorPil(size={"shortest_edge": 32}),
        ),
        "swin": lambda: (
            t.SwinForImageClassification,
            t.SwinConfig(image_size=32, embed_dim=8, depths=[2, 1], num_heads=[1, 2], window_size=4, **classes),
            t.ViTImageProcessorPil(size=square, resample=3),
        ),
        "mobilevit": lambda: (
            t.MobileViTForImageClassification,
            t.MobileViTConfig(
                image_size=64,
                hidden_sizes=[8, 8, 8],
                neck_hidden_sizes=[8, 8, 8, 8, 8, 8, 16],
                num_attention_heads=2,
                initializer_range=0.2,
                **classes,
            ),
            t.MobileViTImageProcessorPil(size={"shortest_edge": 72}, crop_size={"height": 64, "width": 64}),
        ),
        "segformer": lambda: (
            t.SegformerForSemanticSegmentation,
            t.SegformerConfig(
                depths=[1, 1, 1, 1],
                hidden_sizes=[8, 8, 16, 16],
                num_attention_heads=[1, 1, 2, 2],
                decoder_hidden_size=16,
                initializer_range=0.2,
                **classes,
            ),
            t.SegformerImageProcessorPil(size={"height": 64, "width": 64}, image_mean=[0.3, 0.4, 0.5]),
        ),
        "clip": lambda: (
            t.CLIPModel,
            t.CLIPConfig(
                text_config=text, vision_config={**TRANSFORMER, "image_size": 32, "patch_size": 8}, projection_dim=16
            ),
            t.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=square),
        ),
        "detr": lambda: (
            t.DetrForObjectDetection,
            t.DetrConfig(
                backbone_config=_resnet(t, out_features=["stage4"]),
                **_DETECTOR,
                num_queries=6,
                init_std=0.3,
                **classes,
            ),
            t.DetrImageProcessorPil(size={"shortest_edge": 64, "longest_edge": 96}),
        ),
        "rt-detr": lambda: (
            t.RTDetrForObjectDetection,
            t.RTDetrConfig(
                backbone_config=t.RTDetrResNetConfig(
                    embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1, 1, 1, 1], out_indices=[2, 3, 4]
                ),
                **_DETECTOR,
                encoder_hidden_dim=32,
                encoder_in_channels=[8, 16, 16],
                decoder_in_channels=[32, 32, 32],
                num_queries=6,
                num_denoising=0,
                initializer_range=0.1,
                **classes,
            ),
            t.RTDetrImageProcessorPil(size={"height": 64, "width": 64}),
        ),
    }


_DETECTOR = {
    "d_model": 32,
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 1),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 32),
}


def vision_model(name, folder):
    """Saves the model, and returns it with its processor."""
    torch, transformers = libraries()
    kind, config, processor = _vision_models(transformers)[name]()
    model = kind(config)
    if name == "vit":  # Otherwise, many photos would be near ties.
        model.classifier.weight.data *= 4
    if name == "detr":  # so that it is sure of some boxes
        model.class_labels_classifier.weight.data *= 4
        model.class_labels_classifier.bias.data[-1] = -20
    norms = [each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)]
    if norms:  # With the statistics that they start from, the signal dies away within a few layers.
        model.eval()
        for norm in norms:
            norm.train().momentum = 1.0
        with torch.no_grad():
            model(**processor([photo(seed, (64, 64)) for seed in range(16)], return_tensors="pt"))
    model.eval().save_pretrained(folder)
    processor.save_pretrained(folder)
    if name == "clip":
        tokenizer().save_pretrained(folder)
    return model, processor


def timm_model(folder):
    libraries()
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", num_classes=3).eval()
    model.pretrained_cfg |= {"input_size": (3, 32, 32), "crop_pct": 0.9, "mean": (0.2, 0.3, 0.4)}
    timm.models.save_for_hf(model, folder, {"label_names": ["ant", "bee", "cat"]}, safe_serialization=True)
    return model


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
