"""A server whose scripted model calls a tool, and answers once it has read the result."""

import json
from contextlib import contextmanager

from tests.support.checkpoints import EOS, edit_json
from tests.support.scripted import scripted_loop
from tests.support.servers import scripted_server

QUESTION, RESULT, ANSWER = "Where is order 1042?", "shipped on Monday", "It has shipped."
NUMBER = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}


def call_of(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


CALL = call_of("order_status", number=1042)


def order_status(number: int) -> str:
    """Where an order is."""
    assert number == 1042
    return RESULT


@contextmanager
def shop_server(folder, call=CALL, context=2048, **options):
    """The endpoint's `prompts` holds the text of every prompt that the model has read."""
    edit_json(folder / "config.json", max_position_embeddings=context)
    loop = scripted_loop([], max_model_len=context, num_pages=context, chunk_size=context)
    add, prompts = loop.add, []

    def choose_script(request):
        prompts.append(bytes(token for token in request.prompt if token < 256).decode())
        loop.backend.script = [*(ANSWER if RESULT in prompts[-1] else call).encode(), EOS]
        return add(request)

    loop.add = choose_script
    with scripted_server(folder, loop, **options) as server:
        server.prompts, server.loop = prompts, loop
        yield server
