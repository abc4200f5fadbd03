"""The zoo's scorer for language models. It holds a bundle's graphs to `transformers` in float32.

The tokens and the chat template are the library's too, so a fault in how Inlay reads a model cannot hide by being in
both the bundle and its reference.
"""

import hashlib
import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

import numpy as np

from inlay.backends.registry import loader_for
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Origin
from inlay.models.tokenizer import Tokenizer
from inlay.results import Place
from inlay.task_results import Agreement
from inlay.tasklib.decoders.corpus import read_plain_text
from inlay.tasklib.decoders.scoring import Passage, cut_passages, score
from inlay.tasklib.decoders.verify import decoded_per_window, load_for_scoring
from inlay.tasklib.generation.loading import static_model
from inlay.tasklib.generation.settings import settings_of
from job import Cells, Job
from measure import in_child_process

TEXT_TOKENS = 2048
EMULATED_TOKENS = 40
CHAT = Path(__file__).with_name("zoo_chat.toml")
# A decoded token costs the emulator about a third of what a whole prefill window does.
_DECODED_ON_EMULATOR = 4
# This is far more than the tokens need, and spares tokenizing the whole file.
_CHARACTERS_READ = 32 * TEXT_TOKENS
# Some templates print today's date, which would change the tokens from one run to the next.
_CHAT_DATE = datetime(2025, 6, 1)
_TODAY_IN_A_TEMPLATE = re.compile(r"""strftime_now\(["'](.*?)["']\)""")


def loss(job: Job) -> Cells:
    bundle = Bundle.open(job.bundle)
    settings = settings_of(bundle)
    library = LibraryTokenizer(bundle.manifest.source)
    own = Tokenizer.from_bundle(bundle.folder, settings.vocab_size)
    text = _read_text(job)
    notes = []

    tokens = library.encode(text)
    passages = {"text": cut_passages(tokens, library.opening(), settings.context_length, TEXT_TOKENS)}
    if own.opening + own.encode(text) != library.opening() + tokens:
        notes.append("The bundle's tokenizer gives the text other tokens than the library's does.")
    if library.has_chat_template:
        tokens = library.encode_chat(_read_chat())
        passages["chat"] = cut_passages(tokens, [], settings.context_length, settings.context_length)
        own_tokens = own.encode_chat(_read_chat(), open_answer=False, now=_CHAT_DATE)
        if own_tokens != tokens:
            notes.append(
                f"The bundle gives the chat {len(own_tokens):,} tokens, and the library {len(tokens):,}, which are "
                "the ones scored."
            )

    scores = agreements(job, "cpu", passages, decoded_per_window(settings, "cpu"))
    cells = {"KL": f"{scores['text'].kl:.4f}", "Top-1": f"{scores['text'].top1:.1%}", "Note": " ".join(notes)}
    if "chat" in scores:
        cells["KL in a chat"] = f"{scores['chat'].kl:.4f}"
    return cells


def emulator(job: Job) -> Cells:
    bundle = Bundle.open(job.bundle)
    library = LibraryTokenizer(bundle.manifest.source)
    tokens = library.encode(_read_text(job))
    passages = {"text": cut_passages(tokens, library.opening(), settings_of(bundle).context_length, EMULATED_TOKENS)}
    on_cpu = agreements(job, "cpu", passages, _DECODED_ON_EMULATOR)["text"]
    emulated = agreements(job, "emulator", passages, _DECODED_ON_EMULATOR)["text"]
    return {"Emulator": f"{emulated.kl:.4f} ({on_cpu.kl:.4f})"}


def _read_text(job: Job) -> str:
    return read_plain_text(job.wikitext)[:_CHARACTERS_READ]


def agreements(job: Job, place: Place, passages: dict[str, list[Passage]], decoded: int) -> dict[str, Agreement]:
    """The bundle's agreement with the library on each group of passages, under the group's name."""
    bundle = Bundle.open(job.bundle)
    reference = LibraryLogits(bundle.manifest.source, job.work / "logits")
    # PyTorch's model is gone before the bundle is opened, as a large model's two forms do not fit in memory.
    sequences = []
    for group in passages.values():
        sequences += [passage.tokens for passage in group]
    reference.compute_missing(sequences)

    model = static_model(settings_of(bundle), load_for_scoring(loader_for(bundle), place))
    return {name: score(model, reference, group, decoded).overall for name, group in passages.items()}


class LibraryTokenizer:
    def __init__(self, source: Origin) -> None:
        self._tokenizer = import_transformers().AutoTokenizer.from_pretrained(source.name, revision=source.revision)
        self.has_chat_template = bool(self._tokenizer.chat_template)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def opening(self) -> list[int]:
        """The special tokens that the library puts before a plain text."""
        marked = self._tokenizer.encode("a")
        return marked[: marked.index(self.encode("a")[0])]

    def encode_chat(self, messages: list[dict]) -> list[int]:
        # The library lets no caller replace its clock, so the date is written into the template.
        template = _TODAY_IN_A_TEMPLATE.sub(
            lambda call: json.dumps(_CHAT_DATE.strftime(call[1])), self._tokenizer.get_chat_template()
        )
        return self.encode(self._tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False))


class LibraryLogits:
    """PyTorch's logits, in a file for each model and sequence, so that the rows of one model share them."""

    def __init__(self, source: Origin, folder: Path) -> None:
        self._source = source
        self._folder = folder

    def logits(self, sequences: Sequence[Sequence[int]]) -> Iterator[np.ndarray]:
        self.compute_missing(sequences)
        for tokens in sequences:
            yield from np.load(self._path(tokens), mmap_mode="r")

    def compute_missing(self, sequences: Sequence[Sequence[int]]) -> None:
        missing = {}
        for tokens in sequences:
            path = self._path(tokens)
            if not path.exists():
                missing[path] = list(tokens)
        if missing:
            self._folder.mkdir(parents=True, exist_ok=True)
            in_child_process(_write_logits, self._source, missing)

    def _path(self, tokens: Sequence[int]) -> Path:
        digest = _digest(self._source.model_dump(), list(tokens))
        return self._folder / f"{Path(self._source.name).name}-{digest}.npy"


def _write_logits(source: Origin, sequences: dict[Path, list[int]]) -> None:
    import torch

    # Only the eager form of attention applies a cap to the scores, where a model has one.
    model = import_transformers().AutoModelForCausalLM.from_pretrained(
        source.name, revision=source.revision, dtype=torch.float32, attn_implementation="eager"
    )
    for path, tokens in sequences.items():
        with torch.inference_mode():
            logits = model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
        # A run that is stopped here must not leave half a file under the final name.
        unfinished = path.with_suffix(".unfinished.npy")
        np.save(unfinished, logits)
        unfinished.replace(path)


def import_transformers():
    """The import is late, so that a process that only reads saved logits never holds PyTorch."""
    from inlay.load.pytorch.child.torchvision_import import import_torchvision

    import_torchvision()
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return transformers


def _read_chat() -> list[dict]:
    return tomllib.loads(CHAT.read_text(encoding="utf-8"))["message"]


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
