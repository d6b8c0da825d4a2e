"""A support bot with a tool, a glossary and a deadline. Needs `pip install openai` and a server.

python examples/support_bot.py "Where is my order 1042?"
"""

import argparse
import json
import os
import re
from typing import Any

from openai import OpenAI, RateLimitError

ORDERS = {1042: "Order 1042 has shipped. The package arrives on Friday."}
POLICY = "You are a helpful assistant for an online shop."
TOOLS: Any = [
    {
        "type": "function",
        "function": {
            "name": "order_status",
            "description": "Look up an order by its number",
            "parameters": {
                "type": "object",
                "properties": {"number": {"type": "integer", "minimum": 1, "maximum": 9999}},
                "required": ["number"],
            },
        },
    }
]
GLOSSARY = {"keep": ["Friday"], "replace": {"package": "parcel", "shipped": "dispatched"}}


def answer(client: OpenAI, model: str, question: str, deadline_ms: float) -> None:
    messages: Any = [{"role": "system", "content": POLICY}, {"role": "user", "content": question}]
    usual: Any = {
        "model": model,
        "temperature": 0,
        "max_tokens": 100,
        "extra_body": {"deadline_ms": deadline_ms, "glossary": GLOSSARY},
    }
    # A small model seldom calls a tool unbidden. With a larger one, "auto" is enough.
    choice: Any = "required" if re.search(r"\d", question) else "auto"
    reply = client.chat.completions.create(
        messages=messages, tools=TOOLS, tool_choice=choice, **usual
    )
    if reply.choices[0].finish_reason == "tool_calls":
        messages.append(reply.choices[0].message)
        for call in reply.choices[0].message.tool_calls:
            number = json.loads(call.function.arguments)["number"]
            print(f"[order_status({number})]")
            status = ORDERS.get(number, "There is no such order.")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": status})
        reply = client.chat.completions.create(messages=messages, **usual)
    print(reply.choices[0].message.content)
    print("[{steps} steps, deadline met: {deadline_met}]".format(**reply.denoising))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Where is my order 1042?")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--deadline-ms", type=float, default=3000)
    options = parser.parse_args()
    client = OpenAI(base_url=f"{options.url}/v1", api_key=os.getenv("MERCURY_API_KEY", "unused"))
    try:
        answer(client, client.models.list().data[0].id, options.question, options.deadline_ms)
    except RateLimitError:
        print("We are busy just now. Please ask again in a moment.")


if __name__ == "__main__":
    main()
