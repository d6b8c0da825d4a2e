"""transformers' `generate` in fp32, behind just enough HTTP to take its turn with one client."""

import argparse
import json
from collections.abc import Iterator
from threading import Thread
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer


def application(folder: str) -> FastAPI:
    app, tokenizer = FastAPI(), AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def events(body: dict[str, Any]) -> Iterator[str]:
        pieces = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        inputs = tokenizer.apply_chat_template(
            body["messages"], add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        banned = [int(token) for token in body.get("logit_bias", ())]
        options = {"max_new_tokens": body["max_tokens"], "suppress_tokens": banned or None}
        Thread(
            target=model.generate,
            kwargs={**inputs, **options, "do_sample": False, "streamer": pieces},
        ).start()
        for piece in pieces:
            yield f"data: {json.dumps({'choices': [{'delta': {'content': piece}}]})}\n\n"
        yield f"data: {json.dumps({'choices': [{'finish_reason': 'stop'}]})}\n\n"

    @app.get("/v1/models")
    def models() -> dict[str, Any]:
        return {"data": [{"id": folder}]}

    @app.post("/v1/chat/completions")
    def complete(body: dict[str, Any]) -> StreamingResponse:
        return StreamingResponse(events(body), media_type="text/event-stream")

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--port", type=int, required=True)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    uvicorn.run(application(options.folder), host="127.0.0.1", port=options.port)
