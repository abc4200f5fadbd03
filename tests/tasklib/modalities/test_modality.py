"""What each modality says of its items, and what a session loads of it."""

import dataclasses
import subprocess
import sys

import pytest

from inlay.errors import InputError
from inlay.tasklib.modalities.modality import Modality
from inlay.tasklib.modalities.options import ItemOptions
from inlay.tasklib.modalities.photos import Photos
from inlay.tasklib.modalities.sound import Sound
from inlay.tasklib.modalities.text import Text
from tests.support.places import ROOT

VALUES = {"prompt_name": "query", "truncation": "auto", "track": 2}


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(ItemOptions)])
@pytest.mark.parametrize(
    ("modality", "accepted"),
    [(Photos(), []), (Modality("arrays"), []), (Text(), ["prompt_name", "truncation"]), (Sound(), ["track"])],
)
def test_an_option_for_another_kind_of_item_is_refused(modality, accepted, field):
    options = ItemOptions(**{field: VALUES[field]})
    if field in accepted:
        modality.check_options(options, "a model")
    else:
        with pytest.raises(InputError, match=r"the bundle is of a model, and .* is for (text|recordings)"):
            modality.check_options(options, "a model")


def test_finding_the_tasks_loads_no_reader():
    program = "import sys; from inlay.tasklib.registry import tasks; tasks(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "inlay.tasklib.modalities.text.encoder" in loaded
    assert [name for name in loaded if name.startswith("inlay.tasklib") and name.endswith("reader")] == []


# Bundles for the HTP are left out. A device needs no graph library for them, but the reference CPU edits their graphs.
@pytest.mark.parametrize("name", ["ethos-u", "llm-for-cpu"])
def test_a_session_does_not_load_the_graph_library(name):
    folder = ROOT / "tests/stored/format-2" / name
    program = "import sys, inlay; inlay.Session(sys.argv[1], on='cpu').close(); print(*sys.modules)"
    command = [sys.executable, "-c", program, str(folder)]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "inlay.runtime.session" in loaded
    assert "onnx_ir" not in loaded
