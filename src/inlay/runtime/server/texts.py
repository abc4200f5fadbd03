"""What the routes for embeddings and for reranking share: when a text may be cut, and one turn for each text."""

from typing import Any, Literal

from inlay.runtime.server.errors import ApiError
from inlay.runtime.server.models import ServedModel
from inlay.runtime.server.requests import ApiRequest
from inlay.runtime.server.threads import in_thread
from inlay.tasklib.modalities.options import ItemTruncation
from inlay.tasklib.modalities.text.encoder import TextTooLongError


class TextsRequest(ApiRequest):
    truncation: Literal["auto", "disabled"] | bool | None = None
    truncate: Literal["END", "NONE"] | bool | None = None

    def allows_truncation(self) -> bool | None:
        """None leaves it to the model: a text is then cut only where its library cuts it."""
        stated = [value for value in (self.truncation, self.truncate) if value is not None]
        if not stated:
            return None
        return all(value in (True, "auto", "END") for value in stated)


async def predict(
    model: ServedModel, asked: TextsRequest, item: object, field: str, prompt_name: str | None = None
) -> dict[str, Any]:
    """The prediction for one item of the request's `field`.

    Each takes a turn of its own, so that a long list holds up no short one, and ends soon after its client leaves.
    """
    allows_truncation = asked.allows_truncation()
    truncation: ItemTruncation | None = None
    if allows_truncation:
        truncation = "auto"
    next_step = 'Next: shorten it, or send "truncate": true.'
    try:
        async with model.turn:
            answer = await in_thread(
                lambda: model.session.predict(item, prompt_name=prompt_name, truncation=truncation)
            )
    except TextTooLongError as error:
        message = f"{error.cause} {next_step} A bundle that is built with a longer --context-length reads more."
        raise ApiError(400, message, "context_length_exceeded", field) from None
    if answer["truncated"] and allows_truncation is False:
        message = f"a text has more than the {answer['tokens']:,} tokens that the model reads. {next_step}"
        raise ApiError(400, message, "context_length_exceeded", field)
    return answer
