"""Write the operators' pages from the rules: python scripts/operators.py"""

from pathlib import Path

from inlay.targets.rules import RULE_SETS, Rule, hexagon, neutron_shared, tflite_forms

DOCS = Path(__file__).parents[1] / "docs"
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
[`rewrite/lower`](../src/inlay/rewrite/lower) that `build` applies. Where there is none, or it does not fit, the node
runs at a higher precision if that is taken, and else on the CPU.
"""
MICRO = f"""# Operators on microcontrollers

{WRITTEN_BY}
The repair is the file of [`rewrite/lower`](../src/inlay/rewrite/lower) that `build` applies.

## Int8 TFLite

Inlay writes these operators: {", ".join(sorted(tflite_forms.WRITTEN))}. `build` refuses a node that still breaks one of
these rules after its repair.
"""
NEUTRON = f"""
## Neutron, both flows

These follow ExecuTorch's published checks, and were not confirmed by NXP's converter. Both flows take
{", ".join(sorted(neutron_shared.IN_BOTH))}. The new one adds {", ".join(sorted(neutron_shared.ONLY_IN_THE_NEW))}.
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
    micro = MICRO + table(tflite_forms.GATES) + NEUTRON + table(neutron_shared.SHARED)
    for name, (_, rules) in RULE_SETS.items():
        if name != "Hexagon":
            micro += f"\n## {name}\n" + table([rule for rule in rules if rule not in neutron_shared.SHARED])
    return {
        DOCS / "operators.md": HEXAGON + table([*hexagon.GATES, *hexagon.RULES], hexagon.SUPPORTED),
        DOCS / "operators-micro.md": micro,
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
