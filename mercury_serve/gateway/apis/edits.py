"""Inception's `/v1/edit/completions`, which answers as a chat with a rewritten region of a file."""

from pydantic import Field

from mercury_engines import RequestError
from mercury_serve.gateway.apis.chat import ChatReply
from mercury_serve.gateway.core.models import ModelFront
from mercury_serve.gateway.core.reply import Reply
from mercury_serve.gateway.generation.handler import GenerationHandler
from mercury_serve.protocol.messages import Message
from mercury_serve.protocol.requests import EditorRequest
from mercury_serve.text.infill import FENCE, Edit
from mercury_serve.text.model_text import ModelText
from mercury_serve.text.prompts import Prompt, fitted


class EditRequest(EditorRequest):
    messages: list[Message] = Field(min_length=1, max_length=1)


class EditHandler(GenerationHandler[EditRequest]):
    body_type = EditRequest
    needs_template = False
    writes_code = True

    def prompts(self, model: ModelText) -> list[Prompt]:
        return fitted([_prompt(self.body, model)], self.body, model, "messages")

    def reply(self, model: ModelFront, prompts: list[Prompt]) -> Reply:
        return EditReply(model, prompts, self.body)

    def refuse_conflicts(self) -> None:
        super().refuse_conflicts()
        if self.body.stream:
            raise RequestError("edits are not streamed", "stream", "unsupported_parameter")

    def around(self, prompt: Prompt) -> tuple[str, str]:
        return f"{FENCE}\n", f"\n{FENCE}"


class EditReply(ChatReply):
    id_prefix, whole_object = "cmpl-", "edit.completion"


def _prompt(request: EditRequest, model: ModelText) -> Prompt:
    """Ends the prompt with the answer's opening fence, so that the model has only code to generate."""
    (message,), tokenizer = request.messages, model.tokenizer
    tokenizer.require_within(message.content, model.max_text_tokens, "messages")
    edit = Edit.parse(message)
    if tokenizer.has_template:
        asking = [Message(role="user", content=edit.instruction())]
        ids = tokenizer.encode_chat(
            asking, options={**model.template_defaults, "enable_thinking": False}
        )
    else:
        ids = tokenizer.encode_text(f"{edit.instruction()}\n\nThe new part:\n")
    ids += tokenizer.encode_text(f"{FENCE}\n", False)
    after = f"\n{edit.after}" if edit.after else ""
    return Prompt(ids, [message.content], before=edit.before, after=after, stop=(f"\n{FENCE}",))
