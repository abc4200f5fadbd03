"""Write the page of the Python API from its docstrings: python scripts/python_api.py"""

import inspect
import re
from collections.abc import Callable
from pathlib import Path

import inlay
from inlay.tasklib.chat.answers import Generation
from inlay.tasklib.chat.conversation import Conversation
from inlay.tasklib.generation.stream import Stream
from inlay.tasklib.verbs import Transcript

PAGE = Path(__file__).parents[1] / "docs/reference/python.md"
OPENING = """# Python API

`scripts/python_api.py` writes this page from the docstrings. What `inlay` exports is the whole API. The functions take
the [commands'](commands.md) options as keywords, and return their results.

```python
import inlay

inlay.build("HuggingFaceTB/SmolLM2-135M-Instruct", target="snapdragon-x-elite", output="smol")
print(inlay.verify("smol").kl)
with inlay.Session("smol") as session:
    print("".join(session.generate("Hello")))
```
"""
# A session's methods return these, and nothing else makes them.
RETURNED = (Generation, Conversation, Transcript)


def page() -> str:
    exported = [getattr(inlay, name) for name in inlay.__all__ if name != "__version__"]
    functions = [member for member in exported if inspect.isfunction(member)]
    errors = [member for member in exported if inspect.isclass(member) and issubclass(member, Exception)]
    classes = [member for member in exported if member not in (*functions, *errors)]

    parts = [OPENING]
    for function in functions:
        parts.append(_entry("##", f"inlay.{function.__name__}", function, _parameters(function)))
    for a_class in classes:
        is_made_by_users = "__init__" in vars(a_class)
        parameters = _parameters(a_class) if is_made_by_users else None
        parts += [_entry("##", f"inlay.{a_class.__name__}", a_class, parameters), *_members(a_class)]
    for a_class in RETURNED:
        parts += [_entry("##", a_class.__name__, a_class, None), *_members(a_class)]
    for error in errors:
        parts.append(_entry("##", f"inlay.{error.__name__}", error, None))
    return "\n".join(parts)


def _members(a_class: type) -> list[str]:
    entries = []
    members = dict(vars(a_class))
    if issubclass(a_class, Stream):
        members |= {name: getattr(Stream, name) for name in ("cancel", "close")}
    for name, member in members.items():
        if name.startswith(("_", "model_")):
            continue
        title = f"{a_class.__name__}.{name}"
        if isinstance(member, property):
            entries.append(_entry("###", title, member, None))
        elif callable(getattr(a_class, name)):
            entries.append(_entry("###", title, getattr(a_class, name), _parameters(getattr(a_class, name))))
    return entries


def _parameters(function: Callable) -> str:
    """Their types name Inlay's inner modules, so the docstring says in words what each takes."""
    signature = inspect.signature(function)
    plain = []
    for parameter in signature.parameters.values():
        if parameter.name != "self":
            plain.append(parameter.replace(annotation=inspect.Parameter.empty))
    return str(inspect.Signature(plain))


def _entry(level: str, title: str, member: object, parameters: str | None) -> str:
    docstring = inspect.getdoc(member)
    if not docstring:
        raise SystemExit(f"{title} is public, and has no docstring.")
    call = ""
    if parameters is not None:
        waiting = "await " if inspect.iscoroutinefunction(member) else ""
        call = f"`{waiting}{title}{parameters}`\n\n"
    return f"{level} {title}\n\n{call}{_as_markdown(docstring)}\n"


def _as_markdown(docstring: str) -> str:
    """Google's style: a section has a title, and indented items whose further lines are indented once more."""
    text = re.sub(r"\n {8}", " ", docstring)
    text = re.sub(r"^ {4}([\w*]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^([A-Z]\w+):$", r"**\1**\n", text, flags=re.MULTILINE)
    return re.sub(r"^ {4}", "", text, flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
