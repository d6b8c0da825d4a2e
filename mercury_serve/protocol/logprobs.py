"""Log-probabilities in OpenAI's two shapes."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from mercury_serve.protocol.generation import TokenLogprob

_LOWEST = -9999.0  # JSON has no infinity.


def for_chat(logprobs: Sequence[TokenLogprob]) -> dict[str, Any]:
    def entry(token: bytes, value: float) -> dict[str, Any]:
        return {"token": spelling(token), "logprob": max(_LOWEST, value), "bytes": list(token)}

    content = [
        entry(token, value) | {"top_logprobs": [entry(*other) for other in top]}
        for token, value, top in logprobs
    ]
    return {"content": content, "refusal": None}


def for_completion(logprobs: Sequence[TokenLogprob], offset: int) -> dict[str, Any]:
    """`offset` is where the first token starts, in characters."""
    lengths = (characters(each.token) for each in logprobs)
    return {
        "tokens": [spelling(each.token) for each in logprobs],
        "token_logprobs": [max(_LOWEST, each.value) for each in logprobs],
        "top_logprobs": [
            {spelling(other): max(_LOWEST, odds) for other, odds in (*top, (token, value))}
            for token, value, top in logprobs
        ],
        "text_offset": list(accumulate(lengths, initial=offset))[:-1],
    }


def characters(token: bytes) -> int:
    """How many characters start in it."""
    return sum(not 0x80 <= byte < 0xC0 for byte in token)


def spelling(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
