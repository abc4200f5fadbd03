"""What `transformers` or sentence-transformers makes of texts, from their characters to the answer."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from inlay.load.pytorch.child.published import (
    AS_FLOAT32,
    OnnxModel,
    OnnxRun,
    label_scores,
    load_published,
    number_the_labels,
)
from inlay.load.pytorch.messages import OWN_FILES_ONLY
from inlay.load.pytorch.questions import LibraryQuestion, LibraryReply, described

_MOST_PROMPTS = 8


@dataclass(frozen=True)
class _Predictor:
    # It takes one text or two, and any `prompt_name`.
    predict: Callable[..., dict[str, Any]]
    # This module is given the tokens.
    text_model: Any
    prompt_names: list[str] = field(default_factory=list)


class _TooLongError(Exception):
    """The library reads more of a text than the bundle can, so there is no answer to compare its own with."""


def answer(question: LibraryQuestion) -> LibraryReply:
    """For each item: its `texts` and `prompt_name`, the tokens that the model got, and its `answer` or an `error`.

    The first is asked again with each of the model's named prompts.
    """
    details = question.details
    if question.packages[0] == "sentence-transformers":
        predictor = _with_sentence_transformers(question)
    else:
        predictor = _with_transformers(question)
    items = [{"texts": texts, "prompt_name": None} for texts in details["texts"]]
    for name in predictor.prompt_names[:_MOST_PROMPTS]:
        items.append({"texts": details["texts"][0], "prompt_name": name})

    # The wrapper notes the model's tokens in whichever item the loop below has reached.
    item: dict[str, Any] = {}
    forward = predictor.text_model.forward

    def watched_forward(*arguments: Any, **inputs: Any) -> Any:
        mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
        is_real = mask[0] != 0
        for name in ("input_ids", "token_type_ids"):
            if inputs.get(name) is not None:
                item[name] = inputs[name][0][is_real].tolist()
        if len(item["input_ids"]) > details["most_tokens"]:
            raise _TooLongError
        return forward(*arguments, **inputs)

    predictor.text_model.forward = watched_forward
    for item in items:
        options = {}
        if item["prompt_name"]:
            options["prompt_name"] = item["prompt_name"]
        try:
            with torch.no_grad():
                item["answer"] = predictor.predict(*item["texts"], **options)
        except _TooLongError:
            continue
        except Exception as error:  # The libraries' errors have no common base.
            item["error"] = described(error, question.path)
    return LibraryReply({"items": items})


def _with_sentence_transformers(question: LibraryQuestion) -> _Predictor:
    import sentence_transformers
    from sentence_transformers.base.modules.transformer import Transformer

    is_reranker = question.details["task"] == "reranking"
    kind: Any = sentence_transformers.SentenceTransformer
    needed = "last_hidden_state"
    if is_reranker:
        kind = sentence_transformers.CrossEncoder
        needed = "logits"

    is_pooled_already = False
    onnx_file = question.details["onnx"]
    if onnx_file:
        run = OnnxRun(f"{question.path}/{onnx_file}")
        gives_token_vectors = any(len(shape) == 3 for shape in run.output_shapes.values())
        is_pooled_already = not is_reranker and not gives_token_vectors

        def load_onnx(_module: Any, _path: str, _task: str, config: Any, *_arguments: Any, **_options: Any) -> Any:
            return OnnxModel(config, run, needed)

        # The library's own way to run ONNX needs a further package, and would export the model if it saw fit.
        Transformer._load_model = load_onnx

    model = kind(question.path, device="cpu", model_kwargs=dict(AS_FLOAT32), **OWN_FILES_ONLY)
    if is_pooled_already:  # The file holds all of the modules.
        model[0].module_output_name = "sentence_embedding"
        del model[1:]

    def score(query: str, passage: str, **options: Any) -> dict[str, Any]:
        return {"score": model.predict([(query, passage)], **options).item()}

    def embed(text: str, **options: Any) -> dict[str, Any]:
        return {"embedding": model.encode(text, **options).tolist()}

    prompt_names = [name for name, prompt in model.prompts.items() if prompt]
    text_model = _text_tower(model.transformers_model)
    if is_reranker:
        return _Predictor(score, text_model, prompt_names)
    return _Predictor(embed, text_model, prompt_names)


def _with_transformers(question: LibraryQuestion) -> _Predictor:
    task = question.details["task"]
    needed = "logits"
    if task == "text-embedding":
        needed = "last_hidden_state"
    model, _ = load_published(question, needed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(question.path, **OWN_FILES_ONLY)
    if task == "text-classification":
        return _classifier(model, tokenizer)
    if task == "token-classification":
        return _tagger(model, tokenizer)
    return _bare_embedder(model, tokenizer)


def _classifier(model: Any, tokenizer: Any) -> _Predictor:
    names = number_the_labels(model)
    pipeline: Any = transformers.TextClassificationPipeline(model=model, tokenizer=tokenizer, device="cpu")

    def classify(text: str, text_pair: str | None = None) -> dict[str, Any]:
        ranked = pipeline({"text": text, "text_pair": text_pair}, top_k=None, truncation=True)
        return label_scores(ranked, names)

    return _Predictor(classify, model)


def _tagger(model: Any, tokenizer: Any) -> _Predictor:
    """Give each word the tag of its first token.

    The library only guesses where most tokenizers' words end, so this gives only the words that start beyond any
    doubt, after a single space.
    """
    pipeline: Any = transformers.TokenClassificationPipeline(model=model, tokenizer=tokenizer, device="cpu")

    def tag(text: str) -> dict[str, Any]:
        tokens = pipeline(text, ignore_labels=[])
        words = []
        for word in re.finditer(r"(?:^|(?<=\S) )(\S)", text):
            # A token's offsets may or may not take in the space before it.
            first = _first_token_past(tokens, word.start())
            if first and word.start() <= first["start"] <= word.start(1):
                words.append({"start": word.start(1), "tag": first["entity"]})
        return {"words": words}

    return _Predictor(tag, model)


def _first_token_past(tokens: list[dict[str, Any]], position: int) -> dict[str, Any] | None:
    for token in tokens:
        if token["end"] > position:
            return token
    return None


def _bare_embedder(model: Any, tokenizer: Any) -> _Predictor:
    """With no modules, a text's vector is the one that the model gives, or else the mean of its tokens'."""
    if hasattr(model, "get_text_features"):
        run = model.get_text_features
        output_names = ["pooler_output"]
    else:
        run = model.base_model
        output_names = ["sentence_embedding", "text_embeds", "last_hidden_state"]

    def embed(text: str) -> dict[str, Any]:
        outputs = run(**tokenizer(text, truncation=True, return_tensors="pt"))
        name = next(name for name in output_names if name in outputs)
        vector = outputs[name][0]
        if vector.ndim == 2:
            vector = vector.mean(0)
        return {"embedding": vector.tolist()}

    return _Predictor(embed, _text_tower(model.base_model))


def _text_tower(model: Any) -> Any:
    return getattr(model, "text_model", model)
