"""Sound, as files, bytes or arrays. A recording may be of any length, so its task cuts it into windows."""

from inlay.tasklib.modalities.modality import Modality


class Sound(Modality):
    item_options = ("track",)

    def __init__(self) -> None:
        super().__init__("recordings")
