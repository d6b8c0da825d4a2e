"""Makes the errors of a translated request name the fields that its caller sent."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from mercury_engines import RequestError
from mercury_serve.protocol.errors import ApiError

FieldNames = Mapping[str, str]
"""Maps a chat's field to the caller's. What lies below it is kept, unless the key ends in `*`."""

# A path that opens the message, or one that no plain word could be taken for.
_PATH = re.compile(r"(?:^[a-z_]+|(?<![\w'\"/])[a-z]+(?:_[a-z]+)+)(?:\.\w+|\[\d+\])*")
_STEP = re.compile(r"(?=[.\[])")


@contextmanager
def naming_fields(names: FieldNames) -> Iterator[None]:
    def in_message(error: Exception) -> str:
        return _PATH.sub(lambda path: _renamed(path[0], names), str(error))

    try:
        yield
    except RequestError as error:
        if not names:
            raise
        param = error.param and _renamed(error.param, names)
        raise RequestError(in_message(error), param, error.code) from None
    except ApiError as error:
        if not (names and error.param):
            raise
        raise replace(
            error, message=in_message(error), param=_renamed(error.param, names)
        ) from None


def _renamed(path: str, names: FieldNames) -> str:
    steps = _STEP.split(path)
    for length in range(len(steps), 0, -1):
        head = "".join(steps[:length])
        if head in names:
            return names[head] + "".join(steps[length:])
        if f"{head}*" in names:
            return names[f"{head}*"]
    return path
