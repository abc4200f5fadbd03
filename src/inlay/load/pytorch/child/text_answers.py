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
    predict: Callable[..., dict[str, Any]]  # takes one text or two, and any `prompt_name`
    fed: Any  # the module that is given the tokens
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
    items += [{"texts": details["texts"][0], "prompt_name": name} for name in predictor.prompt_names[:_MOST_PROMPTS]]

    item: dict[str, Any] = {}
    forward = predictor.fed.forward

    def watched_forward(*arguments: Any, **inputs: Any) -> Any:
        is_real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))[0] != 0
        for name in ("input_ids", "token_type_ids"):
            if inputs.get(name) is not None:
                item[name] = inputs[name][0][is_real].tolist()
        if len(item["input_ids"]) > details["most_tokens"]:
            raise _TooLongError
        return forward(*arguments, **inputs)

    predictor.fed.forward = watched_forward
    for item in items:
        options = {"prompt_name": item["prompt_name"]} if item["prompt_name"] else {}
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
    is_pooled_already = False
    if onnx_file := question.details["onnx"]:
        run = OnnxRun(f"{question.path}/{onnx_file}")
        is_pooled_already = not is_reranker and 3 not in map(len, run.output_shapes.values())

        def load_onnx(_module: Any, _path: str, _task: str, config: Any, *_arguments: Any, **_options: Any) -> Any:
            return OnnxModel(config, run, "logits" if is_reranker else "last_hidden_state")

        # The library's own way to run ONNX needs a further package, and would export the model if it saw fit.
        Transformer._load_model = load_onnx

    kind: Any = sentence_transformers.CrossEncoder if is_reranker else sentence_transformers.SentenceTransformer
    model = kind(question.path, device="cpu", model_kwargs=dict(AS_FLOAT32), **OWN_FILES_ONLY)
    if is_pooled_already:  # The file holds all of the modules.
        model[0].module_output_name = "sentence_embedding"
        del model[1:]

    def score(query: str, passage: str, **options: Any) -> dict[str, Any]:
        return {"score": model.predict([(query, passage)], **options).item()}

    def embed(text: str, **options: Any) -> dict[str, Any]:
        return {"embedding": model.encode(text, **options).tolist()}

    prompt_names = [name for name, prompt in model.prompts.items() if prompt]
    return _Predictor(score if is_reranker else embed, _text_tower(model.transformers_model), prompt_names)


def _with_transformers(question: LibraryQuestion) -> _Predictor:
    task = question.details["task"]
    model, _ = load_published(question, "last_hidden_state" if task == "text-embedding" else "logits")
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
        return label_scores(pipeline({"text": text, "text_pair": text_pair}, top_k=None, truncation=True), names)

    return _Predictor(classify, model)


def _tagger(model: Any, tokenizer: Any) -> _Predictor:
    """The library only guesses where most tokenizers' words end, so this gives those that start beyond any doubt:
    after a single space. Each has the tag of its first token."""
    pipeline: Any = transformers.TokenClassificationPipeline(model=model, tokenizer=tokenizer, device="cpu")

    def tag(text: str) -> dict[str, Any]:
        tokens = pipeline(text, ignore_labels=[])
        words = []
        for word in re.finditer(r"(?:^|(?<=\S) )(\S)", text):
            # A token's offsets may or may not take in the space before it.
            first = next((token for token in tokens if token["end"] > word.start()), None)
            if first and word.start() <= first["start"] <= word.start(1):
                words.append({"start": word.start(1), "tag": first["entity"]})
        return {"words": words}

    return _Predictor(tag, model)


def _bare_embedder(model: Any, tokenizer: Any) -> _Predictor:
    """With no modules, a text's vector is the one that the model gives, or else the mean of its tokens'."""
    has_towers = hasattr(model, "get_text_features")
    run = model.get_text_features if has_towers else model.base_model

    def embed(text: str) -> dict[str, Any]:
        outputs = run(**tokenizer(text, truncation=True, return_tensors="pt"))
        names = ["pooler_output"] if has_towers else ["sentence_embedding", "text_embeds", "last_hidden_state"]
        states = next(outputs[name][0] for name in names if name in outputs)
        return {"embedding": (states.mean(0) if states.ndim == 2 else states).tolist()}

    return _Predictor(embed, _text_tower(model.base_model))


def _text_tower(model: Any) -> Any:
    return getattr(model, "text_model", model)
