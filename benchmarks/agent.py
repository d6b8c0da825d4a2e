"""Runs an agent's loop on 30 tasks that need one or two lookups, and counts those that it finishes.

A task is finished if the answer holds the fact that only the tools know, and no call was repeated.

    python -m benchmarks.agent mercury-small --lite
"""

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import httpx

from benchmarks.servers import serving

_MAX_TURNS = 5
_CARRIERS = ("DHL", "UPS", "FedEx", "PostNL", "Evri")
_CITIES = ("Oslo", "Lima", "Hanoi", "Porto", "Accra")
_PRODUCTS = ("kettle", "lamp", "backpack", "monitor", "chair")
_PLANS = ("Silver", "Gold", "Basic", "Platinum", "Bronze")
_DAYS = ("Monday", "Thursday", "Friday", "Tuesday", "Saturday")
_ORDERS = tuple(str(1042 + 317 * index) for index in range(5))
_ACCOUNTS = tuple(f"C{208 + 61 * index}" for index in range(5))
_PARCELS = tuple(f"TR{7731 + 419 * index}" for index in range(5))


class Lookup(NamedTuple):
    """A tool with one argument, and its result for each of five values."""

    description: str
    argument: str
    keys: tuple[str, ...]
    result: Callable[[int], dict[str, object]]


LOOKUPS = {
    "get_order": Lookup(
        "Get an order's carrier and tracking code.",
        "order_id",
        _ORDERS,
        lambda i: {"carrier": _CARRIERS[i], "tracking_code": _PARCELS[i]},
    ),
    "track_parcel": Lookup(
        "Get the delivery day of a parcel from its tracking code.",
        "tracking_code",
        _PARCELS,
        lambda i: {"delivery_day": _DAYS[i]},
    ),
    "get_weather": Lookup(
        "Get the current temperature in a city.", "city", _CITIES, lambda i: {"celsius": 11 + 4 * i}
    ),
    "get_price": Lookup(
        "Get the price of a product.", "product", _PRODUCTS, lambda i: {"euros": 37 + 19 * i}
    ),
    "get_account": Lookup(
        "Get the plan of an account.", "account_id", _ACCOUNTS, lambda i: {"plan": _PLANS[i]}
    ),
}


def tasks() -> Iterator[tuple[str, list[str]]]:
    """Yields each question with the facts that its answer must hold. The last two kinds need two lookups."""
    for i, order in enumerate(_ORDERS):
        j = (i + 2) % 5
        yield f"Which carrier has order {order}?", [_CARRIERS[i]]
        yield f"How warm is it in {_CITIES[i]}?", [str(11 + 4 * i)]
        yield f"What does the {_PRODUCTS[i]} cost?", [str(37 + 19 * i)]
        yield f"Which plan is account {_ACCOUNTS[i]} on?", [_PLANS[i]]
        both = f"the {_PRODUCTS[i]} and the {_PRODUCTS[j]}"
        yield f"What are the prices of {both}?", [str(37 + 19 * i), str(37 + 19 * j)]
        yield f"On which day will order {order} be delivered?", [_DAYS[i]]


def tools() -> list[dict[str, Any]]:
    offered = []
    for name, (description, argument, _, _) in LOOKUPS.items():
        schema = {
            "type": "object",
            "properties": {argument: {"type": "string"}},
            "required": [argument],
        }
        function = {"name": name, "description": description, "parameters": schema}
        offered.append({"type": "function", "function": function})
    return offered


def result_of(name: str, arguments: dict[str, str]) -> str:
    lookup = LOOKUPS[name]
    keys, key = [each.lower() for each in lookup.keys], arguments[lookup.argument].lower()
    found = (
        lookup.result(keys.index(key)) if key in keys else {"error": f"unknown {lookup.argument}"}
    )
    return json.dumps(found)


def outcome(client: httpx.Client, model: str, question: str, facts: list[str]) -> str:
    messages: list[dict[str, Any]] = [{"role": "user", "content": question}]
    made = set()
    for _ in range(_MAX_TURNS):
        body = {
            "model": model,
            "messages": messages,
            "tools": tools(),
            "temperature": 0,
            "max_tokens": 96,
        }
        choice = (
            client.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"][0]
        )
        messages.append(message := choice["message"])
        if choice["finish_reason"] != "tool_calls":
            print(question, sorted(made), repr(message["content"]), file=sys.stderr)
            is_right = made and all(fact in (message["content"] or "") for fact in facts)
            return "finished" if is_right else "wrong"
        for call in message["tool_calls"]:
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            if (name, str(arguments)) in made:
                return "repeated a call"
            made.add((name, str(arguments)))
            result = result_of(name, arguments)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return "did not end"


def main() -> None:
    with serving(*sys.argv[1:]) as server, httpx.Client(base_url=server.url, timeout=600) as client:
        model = client.get("/v1/models").json()["data"][0]["id"]
        print(json.dumps(Counter(outcome(client, model, *task) for task in tasks())))


if __name__ == "__main__":
    main()
