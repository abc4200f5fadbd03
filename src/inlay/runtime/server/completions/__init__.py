"""OpenAI's routes for the completions of chats and of plain texts."""

from inlay.runtime.server.completions.reply import CompletionReply
from inlay.runtime.server.completions.request import ChatRequest, CompletionRequest, TextRequest
from inlay.runtime.server.generating import Generating
from inlay.tasklib.chat.answers import Generation


class TextCompletions(Generating[CompletionRequest]):
    kind: type[CompletionRequest] = TextRequest

    def reply(self, asked: CompletionRequest, generation: Generation, model: str) -> CompletionReply:
        return CompletionReply(asked, generation, model)


class ChatCompletions(TextCompletions):
    kind = ChatRequest
