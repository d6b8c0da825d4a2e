"""Converts text to token ids and back. Only the chat template can produce a control token, never a user."""

import hashlib
import json
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import tokenizers

from mercury_engines import RequestError
from mercury_engines.files import read_json
from mercury_serve.protocol.messages import Message, Tool
from mercury_serve.text.chat.formats import HERMES, ChatFormat
from mercury_serve.text.chat.template import read_template
from mercury_serve.text.chat.tool_turns import in_plain_turns
from mercury_serve.text.chat.turns import fitted, with_one_system_turn
from mercury_serve.text.special_tokens import SpecialTokenEscaper, any_of, markers_in
from mercury_serve.text.vocabulary import has_tokenizer, read_vocabulary, stand_in_vocabulary

_PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
_MAX_BYTES_PER_CHARACTER = 4
_SLICE_CHARACTERS = 16_384  # Long text is counted in slices of this length.
_SEAM_TOKENS = 16  # The most tokens that cutting the text between two slices may add.


class Tokenizer:
    """A model's tokenizer and chat template. `_base` parses control tokens, and `_literal` does not."""

    def __init__(
        self,
        folder: Path,
        control_ids: Collection[int] = (),
        stand_in_size: int | None = None,
        chat_template: str | None = None,
    ) -> None:
        """With `stand_in_size`, a folder that has no tokenizer gets a made-up one of that many tokens."""
        made_up = stand_in_size is not None and not has_tokenizer(folder)
        if made_up:
            self._base = stand_in_vocabulary(stand_in_size or 0, control_ids)
        else:
            self._base = read_vocabulary(folder, control_ids)
        self._base.no_truncation()
        self._base.no_padding()

        path = folder / "tokenizer_config.json"
        config = read_json(path) if path.exists() else {}
        self._template = read_template(
            folder, config, chat_template or (_PLAIN_TEMPLATE if made_up else None)
        )

        added = self._base.get_added_tokens_decoder()
        self.added_ids = ids = {token.content: i for i, token in added.items()}
        form = self._template.chat_format if self._template else HERMES
        self.chat_format = form if form.quote in (None, *ids) else HERMES
        self.tag_ids = {tag: ids[tag] for tag in self.chat_format.tags if tag in ids}
        special = {token.content for token in added.values() if token.special}
        self._hidden_ids = {ids[text] for text in special} - set(self.tag_ids.values())

        # Some vocabularies, such as DeepSeek's, do not mark the tokens of their roles as special.
        ordinary = ids.keys() - special - {*self.chat_format.tags, *self.chat_format.result}
        roles = markers_in(self._template.turn_markup, ordinary) if self._template else set()
        self._controls = frozenset(special | roles)
        self._control_ids = frozenset(ids[text] for text in self._controls)
        named = markers_in(self._template.source, ordinary) if self._template else set()
        self._markup = self._controls | named
        self._normalises_controls = self._base.normalizer is not None and any(
            added[token].normalized for token in self._control_ids
        )

        eos = config.get("eos_token")
        eos = eos["content"] if isinstance(eos, dict) else eos
        self.eos_token_id: int | None = self._base.token_to_id(eos) if eos else None

    @cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for two tokenizers if every id has the same spelling in both."""
        return hashlib.sha256("\0".join(self._spellings()).encode()).hexdigest()[:16]

    def _spellings(self) -> Iterator[str]:
        """Yields the tokens one at a time, since the whole vocabulary as a dictionary takes ten megabytes."""
        yield from (self._base.id_to_token(i) or "" for i in range(self._base.get_vocab_size()))
        yield from self.added_ids

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        literal: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(self._base.to_str())
        literal.add_special_tokens(list(self._controls))
        literal.encode_special_tokens = True
        return literal

    @property
    def has_template(self) -> bool:
        return self._template is not None

    def is_native(self, form: ChatFormat) -> bool:
        """Whether the chat template itself writes tool calls in this form."""
        return self._template is not None and self._template.native_format is form

    @property
    def size(self) -> int:
        return 1 + max(self._base.get_vocab().values())

    def described(self, stop_ids: Collection[int]) -> str:
        """Returns the text of a `tokenizer.json` for llguidance, which has every one of `stop_ids`."""
        description = json.loads(self._base.to_str())
        vocab, added = description["model"].get("vocab"), description["added_tokens"]
        unused = [token for token in range(1 + max(stop_ids, default=-1)) if self.is_unused(token)]
        if unused and isinstance(vocab, dict):
            vocab |= self.added_ids  # Or they would be numbered anew, after the larger vocabulary.
            # llguidance wants as many names as there are ids. Loading added tokens takes quadratic time, so
            # only the stop tokens and the last id become one, and the other names are aliases of that last.
            flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
            for token in unused:
                is_added = token in stop_ids or token == unused[-1]
                vocab[name := f"<|unused {token}|>"] = token if is_added else unused[-1]
                if is_added:
                    added.append({"id": token, "content": name, "special": True, **flags})
        return json.dumps(description)

    def is_unused(self, token: int) -> bool:
        return self._base.id_to_token(token) is None

    def spare_ids(self, vocab_size: int) -> list[int]:
        """Returns the ids that only pad the vocabulary or, without any, the special ones that go unused."""
        source = self._template.source if self._template else ""
        unwritten = (token for text, token in self.added_ids.items() if text not in source)
        special = self._hidden_ids.intersection(unwritten) - {*_encode(self._base, "", True)}
        return list(range(self.size, vocab_size)) or sorted(special)

    def names(self, ids: Sequence[int]) -> list[str | None]:
        return [self._base.id_to_token(token) for token in ids]

    def require_within(self, text: str, max_text_tokens: int, param: str) -> None:
        """Refuses text that surely has too many tokens, while tokenising only about as many as the limit."""
        if len(text) <= max(max_text_tokens // _MAX_BYTES_PER_CHARACTER, _SLICE_CHARACTERS):
            return
        starts = range(0, len(text), _SLICE_CHARACTERS)
        slices = (text[at : at + _SLICE_CHARACTERS] for at in starts)
        counts = (len(_encode(self._base, each)) - _SEAM_TOKENS for each in slices)
        if any(total > max_text_tokens for total in accumulate(counts)):
            raise too_long(max_text_tokens, param)

    def encode_text(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Encodes plain text. `_literal` is a second copy in memory, so it is built only if text needs it."""
        ids = _encode(self._base, text, add_special_tokens)
        if self._num_control(ids) == (self._num_added if add_special_tokens else 0):
            return ids
        return _encode(self._literal, text, add_special_tokens)

    def _num_control(self, ids: Sequence[int]) -> int:
        return sum(token in self._control_ids for token in ids)

    @cached_property
    def _num_added(self) -> int:
        """The number of control tokens that the tokenizer puts around any text."""
        return self._num_control(_encode(self._base, "", True))

    def encode_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        options: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        max_text_tokens: int | None = None,
        chat_format: ChatFormat | None = None,
    ) -> list[int]:
        template = self._template
        if template is None:
            raise RequestError("this model has no chat template; use /v1/completions", "messages")
        uses_tools = bool(tools) or any(message.concerns_tools for message in messages)
        form = chat_format or self.chat_format
        tool_tags = (
            self.added_ids.keys() & {*form.call, *form.result, form.quote or ""}
            if uses_tools
            else set()
        )
        # An earlier answer may hold the tags that a model writes itself, which some templates read.
        in_answers, elsewhere = any_of(self._controls | tool_tags), any_of(self._markup | tool_tags)
        escaper = SpecialTokenEscaper()
        turns = [
            escaper.escape(m.for_template(), in_answers if m.role == "assistant" else elsewhere)
            for m in messages
        ]
        if any(turn["role"] == "system" for turn in turns[1:]) and not template.has_late_system:
            turns = with_one_system_turn(turns)
        offered = escaper.escape([tool.model_dump(exclude_none=True) for tool in tools], elsewhere)
        if uses_tools and not self.is_native(form):
            turns, offered = in_plain_turns(turns, offered, form), []
        turns = fitted(turns, template, bool(offered))
        end = uuid.uuid4().hex if continue_final_message else ""
        if end:  # This marks the end of the message, so that what the template adds can be cut off.
            turns[-1] = {**turns[-1], "content": turns[-1]["content"] + end}
        opens_answer = add_generation_prompt and not end
        rendered = template.render(turns, offered, escaper.escape(options, elsewhere), opens_answer)
        rendered = rendered.partition(end)[0] if end else rendered
        if max_text_tokens:
            self.require_within(rendered, max_text_tokens, "messages")
        return self._encode_rendered(rendered, escaper)

    def _encode_rendered(self, rendered: str, escaper: SpecialTokenEscaper) -> list[int]:
        controls = any_of(self._controls)
        if not escaper.is_in(rendered):
            ids = _encode(self._base, rendered)
            if not self._normalises_controls:
                return ids
            # A normaliser can turn look-alike characters into the spelling of a control token.
            if self._num_control(ids) <= len(controls.findall(rendered)):
                return ids
        ids = []
        for index, part in enumerate(controls.split(rendered)):
            if index % 2:
                ids.append(self.added_ids[part])
                continue
            for text in escaper.unescape(part, lambda typed: typed not in self._controls):
                ids += _encode(self._literal, text)
        return ids

    def decode(self, ids: Sequence[int], with_control: bool = False) -> str:
        """Control tokens are left out, except the tags of reasoning and tool calls."""
        shown = [token for token in ids if with_control or token not in self._hidden_ids]
        text: str = self._base.decode(shown, skip_special_tokens=False)
        return text


def too_long(limit: int, param: str) -> RequestError:
    message = (
        f"{param} is far too long: this model's maximum context length is exceeded by any text "
        f"of more than {limit} tokens"
    )
    return RequestError(message, param, "context_length_exceeded")


def _encode(
    tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False
) -> list[int]:
    # The batch call releases the GIL, whereas `encode` would stall every stream while it runs.
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    ids: list[int] = encoding.ids
    return ids
