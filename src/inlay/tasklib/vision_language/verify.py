"""`inlay verify` on photos."""

from dataclasses import replace
from pathlib import Path

from inlay.backends.loader import Loader
from inlay.bundle.manifest import Origin
from inlay.errors import InputError
from inlay.results import Place
from inlay.tasklib.chat.photo_prompts import open_image
from inlay.tasklib.decoders.judging import judge
from inlay.tasklib.decoders.verify import decoder_score, open_reference
from inlay.tasklib.generation.settings import settings_of
from inlay.tasklib.modalities.photos.reader import PhotoReader
from inlay.tasklib.recipes import seen_before
from inlay.tasklib.scores import Score, VerifyOptions
from inlay.tasklib.vision_language.program import vision_of
from inlay.tasklib.vision_language.scoring import score_photos


def score_answers(loader: Loader, place: Place, folder: Path, options: VerifyOptions) -> Score:
    """The photos are tiled as they would be for a user."""
    bundle = loader.bundle
    settings = settings_of(bundle)
    if settings.photos is None:
        raise InputError("this bundle takes no photos.", "leave out --input, and give any text with --text")
    if options.text or options.tokens:
        raise InputError("verify takes either photos, or a text.", "run it once for each")
    bundle.check_files("host")
    found = PhotoReader().read(folder)
    source = open_reference(bundle, settings, options.reference)
    vision = vision_of(source, wanted=True)
    assert vision is not None

    loaded = loader.load(place, settings.components_to_run(drafts=False))
    photos = map(open_image, found.sources)
    scores, passages = score_photos(bundle, loaded, vision, photos, len(found.sources), in_one_tile=False)
    judgement = judge(scores, passages, place, bundle.manifest, about="photos")
    origin = Origin(name=source.source.name, revision=source.source.revision)
    score = decoder_score(f"answers about {found.name}", scores, judgement, origin, loaded.files, options.max_kl)
    return replace(score, warnings=[*seen_before(bundle, folder), *found.notes])
