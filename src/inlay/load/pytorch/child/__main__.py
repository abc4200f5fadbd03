"""Export the model of the request on the command line, into the working folder."""

import sys
import traceback
from pathlib import Path

from inlay.errors import InlayError
from inlay.load.pytorch.child.startup import collect_garbage_seldom, refuse_pickles, stay_offline
from inlay.load.pytorch.child.torchvision_import import import_torchvision
from inlay.load.pytorch.messages import ANSWER_FILE, ExportReply, Request


def main() -> None:
    request = Request.model_validate_json(sys.argv[1])
    try:
        answer = _export(request)
    except InlayError as error:
        traceback.print_exc()
        answer = ExportReply(error=(error.cause, error.next_step))
    Path(ANSWER_FILE).write_bytes(answer.model_dump_json().encode())


def _export(request: Request) -> ExportReply:
    collect_garbage_seldom()
    stay_offline()
    refuse_pickles(request.name)
    from inlay.load.pytorch.child.to_onnx import explained

    with explained(f"PyTorch cannot load {request.name}", "check that its files are whole, or upgrade its library"):
        import_torchvision()
        if request.kind == "pt2":
            from inlay.load.pytorch.child.pt2 import export_pt2 as export
        elif request.kind == "timm":
            from inlay.load.pytorch.child.timm_models import export_timm as export
        else:
            from inlay.load.pytorch.child.transformers_models import export_transformers as export
        return export(request)


if __name__ == "__main__":
    main()
