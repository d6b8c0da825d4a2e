"""Lets `mercury serve` take any setting as a flag, and the flags of `vllm serve`."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from mercury_engines import MercuryError
from mercury_serve.cli.output import note
from mercury_serve.config import Settings
from mercury_serve.config.vllm import SHORT_FLAGS, SWITCHES, translate

_TAKE_SEVERAL = ("lora_modules", "served_model_name", "api_key")
# These are our flags too, but vLLM gives them values that ours lack.
_OTHER_VALUES = ("kv_cache_dtype", "load_format")


def split_flags(
    args: Sequence[str], declared: Mapping[str, bool]
) -> tuple[list[str], dict[str, Any]]:
    """Returns the arguments that the command declares, and the settings that the others stand for.

    `declared` says for each of the command's own flags whether it takes a value.
    """
    own: list[str] = []
    others: dict[str, Any] = {}
    left = list(args)
    while left:
        argument = left.pop(0)
        if not _is_flag(argument):
            own.append(argument)
            continue
        written, equals, attached = argument.partition("=")
        name = written.lstrip("-").replace("-", "_")
        name = SHORT_FLAGS.get(name, name)
        values = [attached] if equals else []
        if _spelt(name) in declared and name not in (*_TAKE_SEVERAL, *_OTHER_VALUES):
            own += [_spelt(name) + equals + attached]
            own += [left.pop(0)] if left and not equals and declared[_spelt(name)] else []
            continue
        is_switch = name in SWITCHES or _is_boolean(name.removeprefix("no_"))
        while left and not (is_switch or _is_flag(left[0])) and _takes_more(name, values, args):
            values.append(left.pop(0))
        name, value = _value_of(name, values, is_switch)
        if others.setdefault(name, value) != value:
            raise MercuryError(f"{_spelt(name)} is given twice, and takes one value")
    translation = translate(others, _spelt)
    if bare := [name for name, value in translation.settings.items() if value is None]:
        raise MercuryError(f"the flag that sets {bare[0]} needs a value")
    for remark in translation.notes:
        note(remark)
    return own, translation.settings


def _takes_more(name: str, values: Sequence[str], args: Sequence[str]) -> bool:
    """Unless the model is named first or by `--model`, a second word is taken to be the model."""
    has_model = not _is_flag(args[0]) or "--model" in args
    return not values or (name in _TAKE_SEVERAL and (has_model or name == "lora_modules"))


def _value_of(name: str, values: Sequence[str], is_switch: bool) -> tuple[str, Any]:
    if is_switch and not values:
        is_negated = name.startswith("no_") and name not in SWITCHES
        return (name.removeprefix("no_"), False) if is_negated else (name, True)
    if len(values) != 1:
        return name, list(values) or None
    if values[0].startswith(("{", "[")) and name not in _TAKE_SEVERAL:
        with suppress(ValueError):
            return name, json.loads(values[0])
    return name, values[0]


def _is_flag(argument: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", argument))


def _is_boolean(name: str) -> bool:
    field = Settings.model_fields.get(name)
    return field is not None and field.annotation in (bool, bool | None)


def _spelt(name: str) -> str:
    return f"--{name.replace('_', '-')}"
