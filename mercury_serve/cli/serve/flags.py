"""Lets `mercury serve` take any setting as a flag, and the flags of `vllm serve`."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mercury_engines import MercuryError
from mercury_engines.models.sources.source import BUILT_IN_MODELS
from mercury_serve.cli.output import note
from mercury_serve.config.vllm import SHORT_FLAGS, is_switch, option_name, takes_value, translate

_TAKE_SEVERAL = ("lora_modules", "served_model_name", "served_model_aliases", "api_key")
# These are our flags too, but vLLM gives them values that ours lack.
_OTHER_VALUES = ("kv_cache_dtype", "load_format")

Flag = tuple[str, list[str]]


def split_flags(
    args: Sequence[str], declared: Mapping[str, bool]
) -> tuple[list[str], dict[str, Any]]:
    """Returns the arguments that the command declares, and the settings that the others stand for.

    `declared` says for each of the command's own flags whether it takes a value.
    """
    own: list[str] = []
    positional: list[str] = []
    flags: list[Flag] = []
    left = list(args)
    while left:
        argument = left.pop(0)
        if not _is_flag(argument):
            positional.append(argument)
            continue
        written, equals, attached = re.sub(r"^-O(\d)$", r"-O=\1", argument).partition("=")
        short, dot, keys = option_name(written.lstrip("-")).partition(".")
        name = SHORT_FLAGS.get(short, short) + dot + keys
        if _spelt(name) in declared and name not in (*_TAKE_SEVERAL, *_OTHER_VALUES):
            own.append(_spelt(name) + equals + attached)
            if left and not equals and declared[_spelt(name)]:
                own.append(left.pop(0))
            continue
        values = [attached] if equals else []
        while left and not (equals or is_switch(name) or _is_flag(left[0])):
            values.append(left.pop(0))
            if name not in _TAKE_SEVERAL:
                break
        flags.append((name, values))
    if not positional and "model" not in dict(flags):
        positional = _take_trailing_model(flags, any(each.startswith("--config") for each in own))
    others: dict[str, Any] = {}
    for name, values in flags:
        value = _value_of(name, values)
        if others.setdefault(name.removesuffix("+"), value) != value:
            raise MercuryError(f"{_spelt(name)} is given twice, and takes one value")
    translation = translate(others, _spelt)
    for remark in translation.notes:
        note(remark)
    return [*positional, *own], translation.settings


def _take_trailing_model(flags: Sequence[Flag], has_config: bool) -> list[str]:
    """The model may follow a flag that takes several values, as in `--served-model-name short org/model`."""
    for name, values in flags:
        if len(values) > 1 and _looks_like_model(values[-1]):
            if has_config:
                raise MercuryError(
                    f"the last value of {_spelt(name)} could also be the model; put the model first"
                )
            return [values.pop()]
    return []


def _looks_like_model(word: str) -> bool:
    if "=" in word.partition("?")[0] or word.startswith("{"):
        return False
    return "/" in word or word in BUILT_IN_MODELS or Path(word).is_dir()


def _value_of(name: str, values: Sequence[str]) -> Any:
    if not values and takes_value(name):
        raise MercuryError(f"{_spelt(name)} needs a value")
    if len(values) != 1:
        return list(values) or True
    (text,) = values
    if name.endswith("+"):
        return text.split(",")
    if (
        "." in name
        or is_switch(name)
        or (text.startswith(("{", "[")) and name not in _TAKE_SEVERAL)
    ):
        with suppress(ValueError):
            return json.loads(text)
    return text


def _is_flag(argument: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", argument))


def _spelt(name: str) -> str:
    head, dot, keys = name.partition(".")
    return f"--{head.replace('_', '-')}{dot}{keys}"
