"""What Qualcomm's HTP takes, through the QNN provider. A differential test holds each rule to the real compiler."""

from inlay.backends.qnn.rules import algebra, movement, resize, tensors, windows
from inlay.backends.qnn.rules.operators import BY_PRECISION, GATES, SUPPORTED
from inlay.backends.qnn.rules.tensors import MOST_AXES
from inlay.targets.rule import rules_in

__all__ = ["GATES", "MOST_AXES", "RULES", "SUPPORTED"]

_MODULES = (algebra, windows, resize, movement, tensors)
RULES = [*BY_PRECISION, *rules_in(*_MODULES)]
