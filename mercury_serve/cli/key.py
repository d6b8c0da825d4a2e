"""`mercury key`: makes an API key, of which the config file holds only the hash."""

import json
import secrets
from typing import Annotated

import yaml
from typer import Argument

from mercury_serve.cli import options
from mercury_serve.cli.output import note
from mercury_serve.protocol.access import Key, digest


def key(
    name: Annotated[str, Argument(help="Its name in the metrics.")], as_json: options.Json = False
) -> None:
    """Make an API key, and the entry that a config file needs for it."""
    secret = f"msk-{secrets.token_urlsafe(32)}"
    parsed = Key.parse({"name": name, "sha256": digest(secret.encode())})
    entry = parsed.model_dump(exclude_unset=True)
    if as_json:
        print(json.dumps(entry | {"key": secret}))
        return
    note(f"The key, which is shown only now: {secret}")
    print(yaml.safe_dump({"keys": [entry]}), end="")
