"""Logprobs in the shapes of OpenAI's chats and completions, and of vLLM's `prompt_logprobs`."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

from mercury_engines.state.request import Score
from mercury_serve.protocol.body import Json
from mercury_serve.protocol.replica import TokenLogprob

# For each token of a prompt: its score, and then the likeliest.
Readings = Sequence[Sequence[Score]]

_MIN_LOGPROB = -9999.0  # JSON has no infinity.


def for_chat(logprobs: Sequence[TokenLogprob]) -> list[Json]:
    def entry(token: bytes, value: float) -> Json:
        return {"token": _text(token), "logprob": _finite(value), "bytes": list(token)}

    return [
        entry(token, value) | {"top_logprobs": [entry(*other) for other in top]}
        for token, value, top in logprobs
    ]


def for_completion(logprobs: Sequence[TokenLogprob], offset: int) -> Json:
    """`offset` is where the first token starts, in characters."""
    lengths = (num_characters(each.token) for each in logprobs)

    def alternatives(token: bytes, value: float, top: Sequence[tuple[bytes, float]]) -> Json | None:
        # Where two tokens are spelt alike, the likelier one must stay.
        pairs = sorted((*top, (token, value)), key=lambda pair: pair[1])
        spelt = {_text(other): _finite(each) for other, each in pairs}
        return None if math.isnan(value) else dict(reversed(spelt.items()))

    return {
        "tokens": [_text(each.token) for each in logprobs],
        "token_logprobs": [_finite(each.value) for each in logprobs],
        "top_logprobs": [alternatives(*each) for each in logprobs],
        "text_offset": list(accumulate(lengths, initial=offset))[:-1],
    }


def echoed(readings: Readings, spellings: Mapping[int, bytes], top: int) -> list[TokenLogprob]:
    return [
        TokenLogprob(
            spellings[own.token],
            own.logprob,
            tuple((spellings[other.token], other.logprob) for other in others[:top]),
        )
        for own, *others in readings
    ]


def aligned(prompt: Sequence[TokenLogprob], text: str) -> list[TokenLogprob]:
    """Takes from a prompt's first token the space that some tokenizers put before `text`, which lacks it."""
    scores = list(prompt)
    if b"".join(each.token for each in scores) == b" " + text.encode():
        first = next(at for at, each in enumerate(scores) if each.token)
        scores[first] = scores[first]._replace(token=scores[first].token[1:])
    return scores


def of_prompt(readings: Readings, spellings: Mapping[int, bytes], top: int) -> list[Json | None]:
    def entry(score: Score) -> Json:
        text = _text(spellings[score.token])
        return {"logprob": _finite(score.logprob), "rank": score.rank, "decoded_token": text}

    return [
        {str(score.token): entry(score) for score in scores[: 1 + top]} if position else None
        for position, scores in enumerate(readings)
    ]


def num_characters(token: bytes) -> int:
    """Counts the UTF-8 characters that start in the token."""
    return sum(not 0x80 <= byte < 0xC0 for byte in token)


def _finite(logprob: float) -> float | None:
    """A prompt's first token has no logprob, which the engine gives as NaN."""
    return None if math.isnan(logprob) else max(_MIN_LOGPROB, logprob)


def _text(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
