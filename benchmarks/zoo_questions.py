"""The zoo's scorer for questions about photos. It holds a bundle to `transformers`, from the file to the logits.

The bundle answers a question about each photo. The library opens the same file, makes its own tiles and tokens, and
predicts that answer. Where the bundle's context has room for fewer tiles, the library is given the same longest edge.
"""

import numpy as np

from inlay.backends.registry import loader_for
from inlay.bundle.folder import Bundle
from inlay.load.samples.dataset import spread
from inlay.tasklib.chat.photo_prompts import open_image
from inlay.tasklib.chat.runner import text_tools
from inlay.tasklib.decoders.scoring import compare, summed_up
from inlay.tasklib.generation.loading import static_model
from inlay.tasklib.generation.settings import settings_of
from inlay.tasklib.modalities.photos.reader import PhotoReader
from inlay.tasklib.vision_language.scoring import ANSWER_TOKENS, question_about, sampled_answer
from job import Cells, Job
from zoo_text import import_transformers

PHOTOS = 30


def loss(job: Job) -> Cells:
    bundle = Bundle.open(job.bundle)
    settings = settings_of(bundle)
    loaded = loader_for(bundle).load("cpu", settings.components_to_run(drafts=False))
    model = static_model(settings, loaded)
    prompts, _ = text_tools(bundle, loaded)
    library = _Library(bundle)
    layout = settings.photos

    by_photo = []
    tiles = 0
    for number, file in enumerate(spread(PhotoReader().read(job.data / "photos/test").sources, PHOTOS)):
        photo = open_image(file)
        in_one_tile = number >= job.settings["photos_in_all_tiles"]
        options = {"max_tokens": ANSWER_TOKENS}
        question = prompts.question(question_about(photo, number), options, in_one_tile=in_one_tile)
        answer, logits = sampled_answer(model, question.prompt, settings.end_tokens, number)
        given = question.photo_tiles[0].given
        edge = next(edge for edge in layout.edges() if layout.grid(photo.size, edge).tiles == given)
        tokens, expected = library.predict(question_about(str(file), number), edge, answer)
        assert tokens == list(question.tokens), f"the library has other tokens for {file.name}"
        by_photo.append([compare(*position) for position in zip(logits, expected, answer, strict=True)])
        tiles += given
        print(f"{file.name}: {given} tiles, KL {np.mean([position.kl for position in by_photo[-1]]):.4f}", flush=True)
    overall = summed_up(by_photo, {}).overall
    note = f"Its KL is that of its answers about {len(by_photo)} photos in {tiles} tiles, from the file to the logits."
    return {"KL": f"{overall.kl:.4f}", "Top-1": f"{overall.top1:.1%}", "Note": note}


class _Library:
    def __init__(self, bundle: Bundle) -> None:
        import torch

        transformers = import_transformers()
        name, revision = bundle.manifest.source.name, bundle.manifest.source.revision
        self._processor = transformers.AutoProcessor.from_pretrained(name, revision=revision, backend="pil")
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(
            name, revision=revision, dtype=torch.float32
        )

    def predict(self, messages: list[dict], edge: int, answer: list[int]) -> tuple[list[int], np.ndarray]:
        """The prompt's tokens, and the logits before each of the answer's."""
        import torch

        self._processor.image_processor.size["longest_edge"] = edge
        inputs = self._processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        prompt = inputs["input_ids"][0].tolist()
        ids = torch.tensor([prompt + answer[:-1]])
        with torch.inference_mode():
            logits = self._model(ids, pixel_values=inputs["pixel_values"], logits_to_keep=len(answer)).logits
        return prompt, logits[0].numpy()
