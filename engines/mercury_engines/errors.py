"""Errors whose message is written for the user and is shown as one line."""


class MercuryError(Exception):
    """A model, a setting or a file cannot be used."""


class RequestError(MercuryError, ValueError):
    """One request is invalid. `param` names the field at fault, and `code` is the API's error code."""

    def __init__(self, message: str, param: str | None = None, code: str = "invalid_value") -> None:
        super().__init__(message)
        self.param = param
        self.code = code
