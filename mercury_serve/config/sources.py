"""Reads the settings. Flags take precedence over `MERCURY_*` variables, and those over a YAML file."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic_settings import EnvSettingsSource, SettingsError

from mercury_engines import MercuryError
from mercury_engines.models.sources.source import bucket_version, hub_commit
from mercury_serve.config.settings import Settings, pin_key, validated
from mercury_serve.config.vllm import option_name, translate
from mercury_serve.protocol.access import Key

logger = logging.getLogger(__name__)

_SECRETS = ("api_key", "keys", "keys_file")


def load_settings(flags: Mapping[str, Any], file: Path | None = None) -> Settings:
    """Merges and checks all the sources. A flag whose value is None counts as not given."""
    given = {name: value for name, value in flags.items() if value is not None}
    values = (read_yaml(file) if file else {}) | _environment() | given
    settings = validated(_with_vllm_key(values))
    if settings.models:  # A flag also takes precedence over each entry's own value.
        overridden = given.keys() - {"model"}
        entries = [
            {name: value for name, value in entry.items() if option_name(name) not in overridden}
            for entry in settings.models
        ]
        settings = settings.model_copy(update={"models": tuple(entries)})
    settings.each_model()  # Checks the entries of `models`.
    return settings


def _with_vllm_key(values: dict[str, Any]) -> dict[str, Any]:
    """As in vLLM, the variable counts only if no key is given in another way."""
    key = os.environ.get("VLLM_API_KEY")
    if key is None or any(values.get(name) is not None for name in _SECRETS):
        return values
    if not key:
        raise MercuryError("VLLM_API_KEY is empty; give a key, or unset it to serve without one")
    return values | {"api_key": key}


def with_secrets_of_this_node(settings: Settings) -> Settings:
    """Fills in missing secrets from this node's environment, because a Serve config should not hold them."""
    names = (*_SECRETS, "batch_store", "metrics_key", "deployment_id")
    secrets = {name: value for name, value in _environment().items() if name in names}
    return validated(_with_vllm_key(secrets | settings.model_dump(exclude_unset=True)))


def with_pinned_revision(settings: Settings) -> Settings:
    """Resolves the revisions of a model and its draft model, so that every replica loads the same weights."""
    known = _environment().get("pinned_revisions", {}) | settings.pinned_revisions
    wanted = ((settings.model, settings.revision), (settings.drafter, settings.draft_revision))
    pinned = {}
    for model, revision in wanted:
        if model is None:
            continue
        key = pin_key(model, revision)
        try:
            pin = known.get(key) or hub_commit(model, revision) or bucket_version(model, revision)
        except MercuryError as error:
            raise MercuryError(
                f"{error}. Replicas could load different weights, so the deployment is refused; "
                "if the nodes have the model already, give its full commit as the revision"
            ) from error
        if pin:
            logger.warning("%s is pinned to revision %s", model.partition("?")[0], pin)
            pinned[key] = pin
    return settings.model_copy(update={"pinned_revisions": pinned})


def _environment() -> dict[str, Any]:
    try:
        variables = EnvSettingsSource(Settings, env_ignore_empty=True)()
    except SettingsError as error:
        name = re.search(r'field "(\w+)"', str(error))
        variable = f"MERCURY_{name[1].upper() if name else '*'}"
        raise MercuryError(f"{variable} must be a JSON list or object") from None
    # An empty variable counts as unset, except for keys: a missing secret must not leave the service open.
    secrets = {name: os.environ.get(f"MERCURY_{name.upper()}") for name in _SECRETS}
    environment = {name: value for name, value in secrets.items() if value is not None} | variables
    # Kubernetes sets MERCURY_PORT=tcp://... in every pod beside a Service named "mercury".
    if str(environment.get("port")).startswith("tcp://"):
        del environment["port"]
    return environment


def read_keys(path: Path) -> list[Key]:
    values = read_yaml(path.expanduser())
    if values.keys() != {"keys"}:
        raise MercuryError(f"{path} must hold `keys`, as `mercury key` prints it, and nothing else")
    return validated(values, f"{path}: ").listed_keys()


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        source = path.read_bytes()
        values = yaml.safe_load(source) or {}
    except OSError as error:
        raise MercuryError(f"cannot read {path}: {error.strerror}") from error
    except yaml.YAMLError as error:
        # Only the line number is shown, because the text around it may hold the API key.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise MercuryError(f"{path} is not valid YAML{where}") from None
    if not isinstance(values, dict):
        raise MercuryError(f"{path} must hold `setting: value` lines")
    # The names are read from the syntax tree, where a repeated key has not yet replaced the earlier one.
    tree = yaml.compose(source, yaml.SafeLoader)
    names = [option_name(str(key.value)) for key, _ in tree.value] if tree and values else []
    for name in names:
        if names.count(name) > 1:
            raise MercuryError(f"{path} sets {name!r} twice")
    given = dict(zip(names, values.values(), strict=True))
    translation = translate(given, lambda name: f"{name!r} in {path}")
    for remark in translation.notes:
        logger.warning(remark)
    settings = translation.settings
    for name in _SECRETS:
        if name in settings and settings[name] is None:
            advice = "give a key, or remove the line to serve without one"
            raise MercuryError(f"{name} is empty in {path}; {advice}")
    return settings
