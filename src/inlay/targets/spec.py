"""What the spec of every chip has."""

import json
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9 ._+-]{0,63}$")]
Kibibytes = Annotated[int, Field(strict=True, ge=1, le=2**22)]


class Chip(BaseModel):
    """A chip's spec. Each family's back end adds its own fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Name
    family: str
    aliases: tuple[Name, ...] = ()

    def to_toml(self) -> str:
        # Names hold no character that JSON and TOML would write differently.
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in self.model_dump().items()]
        return "".join(lines)
