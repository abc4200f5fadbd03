"""For a chip that runs Linux: a README that loads the compiled file through NXP's delegate, and a test of it."""

from inlay.backends.ethos_u.spec import EthosU
from inlay.backends.micro.firmware import Kit, render
from inlay.bundle.pending import PendingBundle

# NXP's Linux images have the delegate here.
_DELEGATE = "/usr/lib/libethosu_delegate.so"


def write(pending: PendingBundle, kit: Kit, chip: EthosU) -> None:
    values = {"chip": chip, "models": kit.models, "delegate": _DELEGATE}
    pending.add("README.md", "application").write_bytes(render(__name__, "README.md.jinja", values))
    for model in kit.models:
        if model.vector:
            test = render(__name__, "test.py.jinja", {"model": model, "delegate": _DELEGATE})
            pending.add(f"{model.symbol}_test.py", "application").write_bytes(test)
