"""The service's settings: their fields and checks (`settings`), and where they are read from (`sources`)."""

from mercury_serve.config.settings import WHOLE_SERVICE, Settings, check_keys, validated
from mercury_serve.config.sources import (
    load_settings,
    read_keys,
    with_pinned_revision,
    with_secrets_of_this_node,
)

__all__ = [
    "WHOLE_SERVICE",
    "Settings",
    "check_keys",
    "load_settings",
    "read_keys",
    "validated",
    "with_pinned_revision",
    "with_secrets_of_this_node",
]
