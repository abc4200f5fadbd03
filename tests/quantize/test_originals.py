"""The user's own model runs once for a build's samples, however often the bundle is tried."""

import numpy as np
import pytest

from inlay import resources
from inlay.quantize.originals import OriginalOutputs


class Counting:
    """A component whose model gives its input, and how many samples that session had run before."""

    def __init__(self, tflite, state):
        self.tflite = tflite
        self.state = state
        self.sessions = 0

    def open_reference(self):
        self.sessions += 1
        seen = []

        def run(sample):
            seen.append(sample)
            return {"y": int(sample["x"][0]), "before": len(seen) - 1}

        return run


def samples(*numbers):
    return [{"x": np.array([number])} for number in numbers]


def test_the_same_samples_are_not_run_again_and_others_are():
    component = Counting(tflite=None, state=None)
    originals = OriginalOutputs()
    assert originals.of(component, samples(1, 2)) == originals.of(component, samples(1, 2))
    assert component.sessions == 1
    assert [outputs["y"] for outputs in originals.of(component, samples(1, 3))] == [1, 3]


@pytest.mark.parametrize(("state", "before"), [(None, [0, 0, 0, 1, 1]), ("streaming", [0, 1, 2, 3, 4])])
def test_a_tflite_files_samples_keep_their_order_and_share_a_session_if_state_links_them(state, before, monkeypatch):
    monkeypatch.setattr(resources, "cores", lambda: 3)
    outputs = OriginalOutputs().of(Counting(tflite="a file", state=state), samples(5, 6, 7, 8, 9))
    assert [result["y"] for result in outputs] == [5, 6, 7, 8, 9]
    assert [result["before"] for result in outputs] == before
