"""OpenAI's route for responses. Nothing is stored, so each request holds its whole conversation."""

from inlay.runtime.server.generating import Generating
from inlay.runtime.server.responses.reply import ResponseReply
from inlay.runtime.server.responses.request import ResponseRequest
from inlay.tasklib.chat.answers import Generation


class Responses(Generating[ResponseRequest]):
    kind = ResponseRequest

    def reply(self, asked: ResponseRequest, generation: Generation, model: str) -> ResponseReply:
        return ResponseReply(asked, generation, model)
