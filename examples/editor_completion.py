"""Completes code at a cursor, as an editor would. Needs only a running server.

python examples/editor_completion.py [FILE]    # The file marks the cursor with <|>.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

CURSOR = "<|>"
LANGUAGES = {".py": "python", ".java": "java", ".js": "js", ".ts": "ts", ".go": "go", ".cpp": "cpp"}
SAMPLE = f'''import math


def circle_area(radius):
    """Return the area of a circle."""
    {CURSOR}


print(circle_area(2))
'''


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    headers = {"Authorization": f"Bearer {os.getenv('MERCURY_API_KEY', 'unused')}"}
    data = None if body is None else json.dumps(body).encode()
    try:
        with urlopen(Request(url, data, headers)) as response:
            return json.load(response)
    except HTTPError as error:
        sys.exit(json.load(error)["error"]["message"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--deadline-ms", type=float, default=2000)
    options = parser.parse_args()
    source = options.file.read_text(encoding="utf-8-sig") if options.file else SAMPLE
    before, _, after = source.partition(CURSOR)
    request = {
        "model": call(f"{options.url}/v1/fim/completions/models")["data"][0]["id"],
        "prompt": before,
        "suffix": after,
        "max_tokens": 64,
        "stop": ["\n\n"],
        "code_language": LANGUAGES.get(options.file.suffix if options.file else ".py"),
        "deadline_ms": options.deadline_ms,
    }
    (choice,) = call(f"{options.url}/v1/fim/completions", request)["choices"]
    print(before + choice["text"] + after, end="")
    print(f"checks: {choice.get('code_checks')}", file=sys.stderr)


if __name__ == "__main__":
    main()
