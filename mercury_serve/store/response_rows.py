"""How a response and its input are laid out in a row of the store."""

from collections.abc import Sequence

from pydantic_core import from_json, to_json

from mercury_serve.protocol.body import Json

_PREFIXES = {"message": "msg", "reasoning": "rs"}
_INPUT_MARK = "i"


def response_id_of(item_id: str) -> str:
    """An item's id is a prefix, its response's id and its index, so it needs no table of its own."""
    return "resp_" + item_id.partition("_")[2][:32]


def is_input_item(item_id: str) -> bool:
    return item_id.partition("_")[2][32:33] == _INPUT_MARK


def as_row(items: Sequence[Json], response: Json, parent: str | None) -> Json:
    """Returns all columns but `owner` and `expires`. Logprobs go apart, since no later turn reads them."""

    def with_id(index: int, item: Json) -> Json:
        own = f"{response['id'].removeprefix('resp_')}{_INPUT_MARK}{index}"
        return {"id": f"{_PREFIXES.get(item['type'], 'fc')}_{own}"} | item

    output, logprobs = [], {}
    for item in response["output"]:
        if item["type"] == "message":
            (part,) = item["content"]
            logprobs[item["id"]] = part["logprobs"]
            item = item | {"content": [part | {"logprobs": []}]}
        output.append(item)
    encoded = {
        "input": to_json([with_id(*each) for each in enumerate(items)]),
        "output": to_json(output),
        "details": to_json([response | {"output": None, "store": True}, logprobs]),
    }
    texts = {name: data.decode() for name, data in encoded.items()}
    return {
        "id": response["id"],
        "parent": parent,
        "bytes": sum(map(len, encoded.values())),
    } | texts


def as_response(output: str, details: str) -> Json:
    rest, logprobs = from_json(details)
    response: Json = rest | {"output": from_json(output)}
    for item in response["output"]:
        if item["id"] in logprobs:
            item["content"][0]["logprobs"] = logprobs[item["id"]]
    return response
