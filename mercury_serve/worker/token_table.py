"""A model's vocabulary as llguidance knows it."""

import json
from functools import cached_property

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from mercury_engines import RequestError
from mercury_engines.runtime.request import Limits
from mercury_serve.text.markers import THOUGHT
from mercury_serve.text.strict import StrictText
from mercury_serve.text.tokenizer import Tokenizer


class TokenTable:
    """Each token's bytes. Made on first use, which takes a second and some tens of megabytes."""

    def __init__(self, tokenizer: Tokenizer, limits: Limits) -> None:
        self.decode = tokenizer.decode
        self.strict = StrictText(tokenizer.decode)
        self.thought_ids = [tokenizer.tag_ids.get(tag) for tag in THOUGHT]
        self.size = limits.vocab_size
        self._tokenizer, self.stop_ids = tokenizer, sorted(limits.stop_token_ids)

    @cached_property
    def guidance(self) -> LLTokenizer:
        size = max(self.size, self._tokenizer.size)
        try:
            return LLTokenizer(
                self._tokenizer.described(self.stop_ids), size, self.stop_ids or None
            )
        except ValueError as error:
            message = (
                f"this model's tokenizer cannot be used for formats, tools or logprobs: {error}"
            )
            raise RequestError(message, code="unsupported_parameter") from None

    def spell(self, token: int) -> bytes:
        """Control tokens have no text."""
        if self.guidance.is_special_token(token):
            return self.decode([token]).encode()
        return self.guidance.decode_bytes([token])

    def mask_of(self, matcher: LLMatcher) -> Tensor:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        return torch.from_numpy(np.unpackbits(bits, count=self.size, bitorder="little").view(bool))

    def starting(self, text: bytes) -> Tensor | None:
        """The tokens with which an answer that starts with `text` can start, if there are any."""
        grammar = f"start: {json.dumps(text.decode())} /(?s:.*)/"
        allowed = self.mask_of(LLMatcher(self.guidance, grammar, log_level=0))
        return allowed if allowed.any() else None
