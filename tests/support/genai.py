"""The same conversations through stock onnxruntime-genai and through Inlay."""

import contextlib
import json
import subprocess
import sys
from unittest import mock

from inlay.backends.cpu import shared_weights
from inlay.backends.cpu.onnx_session import open_on_cpu
from inlay.bundle.folder import Bundle
from inlay.tasklib.chat.answer_parts import AnswerForm
from inlay.tasklib.chat.answers import Generation
from inlay.tasklib.chat.chat_options import ChatOptions
from inlay.tasklib.chat.prompts import Question
from inlay.tasklib.chat.runner import text_tools
from inlay.tasklib.generation.sampling import Sampling
from inlay.tasklib.generation.sequence import TokenSequence
from tests.support import tiny
from tests.support.language_models import PREFILL, load_model, random_tokens
from tests.support.places import ROOT

ANSWER = 5
# Prompts shorter than, equal to and several times the window; then three turns, with the end-of-turn token in them.
CONVERSATIONS = [
    *([random_tokens(length, seed=length)] for length in (2, PREFILL - 3, PREFILL, 3 * PREFILL + 1)),
    [[*random_tokens(length, seed=length), tiny.EOS] for length in (10, 0, PREFILL - 2)],
]
# In a process of its own: genai keeps providers for good, and a fault in it can be a crash.
DRIVER = """
import json, sys
from pathlib import Path
from chat import Chat

chat, answers = Chat(Path(sys.argv[1])), []
for turns in json.load(sys.stdin):
    chat.restart()
    generator, history = chat.generator, []
    for turn in turns:
        answers.append(chat.continue_from(history + turn, int(sys.argv[2])))
        history += turn + answers[-1]
    assert chat.generator is generator, "the cache was not kept between turns"
Path(sys.argv[3]).write_text(json.dumps(answers))
"""
PROGRAMS = ROOT / "src/inlay/backends/qnn/application/exported"


def genai_answers(folder):
    result = folder.parent / "answers.json"
    command = [sys.executable, "-c", DRIVER, folder, str(ANSWER), result]
    done = subprocess.run(command, input=json.dumps(CONVERSATIONS), capture_output=True, text=True, cwd=PROGRAMS)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(result.read_text())


def inlay_answers(folder, on):
    """The graphs run as written, as in genai. The reference CPU's integer products could turn a near tie."""
    with mock.patch.object(shared_weights, "open_sharing_weights", lambda paths: list(map(open_on_cpu, paths))):
        model = load_model(folder, on)
    answers = []
    for turns in CONVERSATIONS:
        history = []
        for turn in turns:
            lease = contextlib.nullcontext(TokenSequence(model))
            generation = Generation(
                lease,
                text_tools(Bundle.open(folder))[1],
                Question((*history, *turn), Sampling(max_tokens=ANSWER), ChatOptions(), AnswerForm(), range(0)),
            )
            list(generation)
            answers.append(generation.tokens)
            history += turn + generation.tokens
    assert len({token for answer in answers for token in answer}) > 15, "the answers are too dull to prove much"
    return answers
