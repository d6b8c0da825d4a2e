"""Selects the part of a prompt against which an answer's code is checked."""

import re

from mercury_serve.protocol.formats import Language
from mercury_serve.protocol.replica import CodeTask
from mercury_serve.text.code.syntax import check_syntax

_TOP_LEVEL = re.compile(r"(?m)^(?!else|elif|except|finally)[A-Za-z@#]")
# These limits are small because the context is parsed again for each line of the answer.
_USUAL_CHARACTERS, _MAX_CHARACTERS = 4_000, 10_000


def code_task(language: Language, before: str | None, after: str) -> CodeTask:
    """Keeps the prompt from a top-level line after which it parses, since editors send truncated files."""
    if before is None:
        return CodeTask(language=language)
    fences, fence = list(re.finditer(r"(?m)^(`{3,}).*\n", before)), ""
    if len(fences) % 2:
        before, fence = before[fences[-1].end() :], fences[-1][1]
    starts = [0, *(line.start() for line in _TOP_LEVEL.finditer(before) if line.start())]
    near = [start for start in starts if len(before) - start <= _USUAL_CHARACTERS]
    for start in dict.fromkeys([*near[:4], *starts[:-4:-1]]):
        if len(before) - start > _MAX_CHARACTERS:
            continue
        if check_syntax(language, before[start : before.rfind("\n") + 1]).fault is None:
            return CodeTask(language=language, before=before[start:], after=after, fence=fence)
    return CodeTask(language=language, before=before[-1:], fence=fence, is_sound=False)
