"""Errors whose message is written for the user, and is shown as one line."""


class MercuryError(Exception):
    """A model, a setting or a file cannot be used."""


class RequestError(MercuryError, ValueError):
    """One request is at fault. `param` names its field and `code` the kind of fault."""

    def __init__(self, message: str, param: str | None = None, code: str = "invalid_value") -> None:
        super().__init__(message)
        self.param = param
        self.code = code
