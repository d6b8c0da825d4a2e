"""Prints each frame of a diffusing stream on a line, with its masks as blocks. See docs/tutorial.md.

curl -sSN http://127.0.0.1:8000/v1/chat/completions -d '{"diffusing": true, ...}' | python examples/frames.py
"""

import json
import sys

for line in sys.stdin:
    if line.startswith("{"):
        sys.exit(line)
    chunk = json.loads(line.removeprefix("data: ")) if line.startswith("data: {") else {}
    if meta := chunk.get("diffusion_meta"):
        text = chunk["choices"][0]["delta"]["content"]
        for start, end in reversed(meta["masks"]):
            text = f"{text[:start]} ▒{text[end:]}"
        print(f"step {meta['steps']:2}:", " ".join(text.split()))
