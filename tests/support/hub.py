"""Files of published models, where the hub can be reached."""

import huggingface_hub
import pytest


def fetched(repository, file):
    try:
        return huggingface_hub.hf_hub_download(repository, file)
    except OSError as error:
        pytest.skip(f"the hub does not give {repository}: {error}")
