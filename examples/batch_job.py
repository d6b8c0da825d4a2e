"""Sorts tickets by topic as a batch job on a running server. Needs `pip install openai`.

python examples/batch_job.py

With no server, this does the same:
mercury batch examples/tickets.csv sorted.csv --temperature 0
"""

import argparse
import csv
import json
import os
import time
from pathlib import Path

from openai import OpenAI

TICKETS = Path(__file__).with_name("tickets.csv")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    url = parser.parse_args().url
    client = OpenAI(base_url=f"{url}/v1", api_key=os.getenv("MERCURY_API_KEY", "unused"))
    model = client.models.list().data[0].id

    lines = []
    for ticket in csv.DictReader(TICKETS.read_text(encoding="utf-8").splitlines()):
        body = {
            "model": model,
            "messages": [{"role": "user", "content": ticket["prompt"]}],
            "guided_choice": json.loads(ticket["guided_choice"]),
            "temperature": 0,
        }
        row = {
            "custom_id": ticket["id"],
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": body,
        }
        lines.append(json.dumps(row))
    file = client.files.create(file=("tickets.jsonl", "\n".join(lines).encode()), purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
    )
    while batch.status in ("validating", "in_progress", "finalizing"):
        time.sleep(1)
        batch = client.batches.retrieve(batch.id)

    print(f"{batch.status}: {batch.request_counts}")
    for file_id in filter(None, (batch.output_file_id, batch.error_file_id)):
        for result in map(json.loads, client.files.content(file_id).text.splitlines()):
            said = result["error"] or result["response"]["body"]["choices"][0]["message"]["content"]
            print(result["custom_id"], said)


if __name__ == "__main__":
    main()
