"""Write docs/operators.md from the rules: python scripts/operators.py"""

from pathlib import Path

from inlay.targets.rules import Rule, hexagon

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
EFFECTS = {"refused": "CPU", "fails": "compile fails", "wrong": "**wrong values**", "slow": "a poorer form"}
OPENING = """# Operators on Hexagon

`scripts/operators.py` writes this page from the rules that `inlay check` and `inlay build` use.

The NPU takes these operators, within the rules below: {supported}.

"Left alone" is what the stock tools would make of a node that breaks the rule. The repair is the file of
[`rewrite/lower`](../src/inlay/rewrite/lower) that `build` applies. Where there is none, or it does not fit, the node
runs at a higher precision if that is taken, and else on the CPU.

| Rule | Operators | Limit | Left alone | Repair |
|---|---|---|---|---|
"""


def row(rule: Rule) -> str:
    operators = "all others" if rule.name in ("composite_operator", "other_operator") else "all"
    if rule.operators and len(rule.operators) < len(hexagon.SUPPORTED) / 2:
        operators = ", ".join(sorted(rule.operators))
    return f"| `{rule.name}` | {operators} | {rule.sentence} | {EFFECTS[rule.effect]} | {rule.repair or ''} |\n"


def page() -> str:
    rows = "".join(map(row, (*hexagon.GATES, *hexagon.RULES)))
    return OPENING.format(supported=", ".join(sorted(hexagon.SUPPORTED))) + rows


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
