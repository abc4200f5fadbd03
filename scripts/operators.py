"""Write the operators' pages from the rules: python scripts/operators.py"""

from pathlib import Path

from inlay.backends.ethos_u import rules as ethos_u
from inlay.backends.micro import rules as tflite_forms
from inlay.backends.micro.untouched_rules import untouched_rules
from inlay.backends.neutron.rules import both_flows, new_flow, old_flow
from inlay.backends.qnn import rules as hexagon
from inlay.targets.rule import Rule, rules_in

MICRO_RULES = {"Neutron, new flow": new_flow.RULES, "Neutron, old flow": old_flow.RULES, "Ethos-U": rules_in(ethos_u)}
DOCS = Path(__file__).parents[1] / "docs/reference"
EFFECTS = {
    "refused": "CPU",
    "fails": "compile fails",
    "wrong": "**wrong values**",
    "slow": "a poorer form",
    "unwritable": "no file",
}
WRITTEN_BY = "`scripts/operators.py` writes this page from the rules that `inlay check` and `inlay build` use."
HEXAGON = f"""# Operators on Hexagon

{WRITTEN_BY}

The NPU takes these operators, within the rules below: {", ".join(sorted(hexagon.SUPPORTED))}.

"Left alone" is what the stock tools would make of a node that breaks the rule. The repair is the file of
[`rewrite/lower`](../../src/inlay/rewrite/lower) that `build` applies. Where there is none, or it does not fit, the node
runs at a higher precision if that is taken, and else on the CPU.
"""
MICRO = f"""# Operators on microcontrollers

{WRITTEN_BY}
The repair is the file of [`rewrite/lower`](../../src/inlay/rewrite/lower) that `build` applies.

## Int8 TFLite

Inlay writes these operators: {", ".join(sorted(tflite_forms.WRITTEN))}. `build` refuses a node that still breaks one of
these rules after its repair, unless it is an operator of a TFLite file, which is then passed through.
"""
UNTOUCHED = """
## Operators that are passed through

The first of these that fits says why one stays on the CPU. An Ethos-U takes a plain fused LSTM, and a U85 also
reads and assigns variables.
"""
NEUTRON = f"""
## Neutron, both flows

These follow ExecuTorch's published checks, and were not confirmed by NXP's converter. Both flows take
{", ".join(sorted(both_flows.IN_BOTH))}. The new one adds {", ".join(sorted(both_flows.ONLY_IN_THE_NEW))}.
"""


def row(rule: Rule, supported: set[str]) -> str:
    operators = "all others" if rule.name in ("composite_operator", "other_operator") else "all"
    if rule.operators and len(rule.operators) < len(supported) / 2:
        operators = ", ".join(sorted(rule.operators))
    return f"| `{rule.name}` | {operators} | {rule.sentence} | {EFFECTS[rule.effect]} | {rule.repair or ''} |\n"


def table(rules: list[Rule], supported: set[str] = tflite_forms.WRITTEN) -> str:
    header = "\n| Rule | Operators | Limit | Left alone | Repair |\n|---|---|---|---|---|\n"
    return header + "".join(row(rule, supported) for rule in rules)


def pages() -> dict[Path, str]:
    micro = (
        MICRO + table(tflite_forms.GATES) + UNTOUCHED + table(untouched_rules()) + NEUTRON + table(both_flows.SHARED)
    )
    for name, rules in MICRO_RULES.items():
        if name.startswith("Neutron"):
            rules = [rule for rule in rules if rule not in both_flows.SHARED]
        micro += f"\n## {name}\n" + table(rules)
    return {
        DOCS / "operators.md": HEXAGON + table([*hexagon.GATES, *hexagon.RULES], hexagon.SUPPORTED),
        DOCS / "operators-micro.md": micro,
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
