"""Have the model's library answer the question in the working folder."""

import importlib
import json
import sys
import traceback
from pathlib import Path

import numpy as np

from inlay.load.pytorch.child.startup import collect_garbage_seldom, refuse_pickles, stay_offline
from inlay.load.pytorch.child.torchvision_import import import_torchvision
from inlay.load.pytorch.questions import QUESTION_FILE, REPLY_FILE, LibraryQuestion, described


def main() -> None:
    question = LibraryQuestion(**json.loads(Path(QUESTION_FILE).read_bytes()))
    collect_garbage_seldom()
    stay_offline()
    try:
        if "torch" in question.packages:
            refuse_pickles("the model")
            import_torchvision()
        else:
            # transformers imports PyTorch wherever it finds it, which takes longer than all the rest.
            sys.modules.update(dict.fromkeys(["torch", "torchvision"]))  # type: ignore[arg-type]
        answerer = importlib.import_module(f"{__package__}.{question.answerer}")
        reply = answerer.answer(question)
    except Exception as error:  # The libraries' errors have no common base.
        traceback.print_exc()
        sys.exit(described(error, question.path))
    np.savez(REPLY_FILE, allow_pickle=False, **reply.packed())


if __name__ == "__main__":
    main()
