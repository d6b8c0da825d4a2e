"""OpenVINO GenAI's continuous batching, behind just enough HTTP to take its turns. It has no server of its own.

This file runs in OpenVINO's environment, so it imports nothing of ours.
"""

import argparse
import asyncio
import json
from collections.abc import AsyncIterator, Callable
from itertools import count
from queue import SimpleQueue
from threading import Thread
from typing import Any, NamedTuple

import numpy as np
import openvino
import openvino_genai as genai
import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from transformers import AutoTokenizer

_CACHE_GB, _DRAFTS = 2, 4


class Job(NamedTuple):
    prompt: list[int]
    max_tokens: int
    deliver: Callable[[list[int] | None], object]
    """Takes each step's tokens, and then None."""


def step_for_ever(pipeline: Any, arrivals: SimpleQueue[Job], drafts: int) -> None:
    running, ids = list[tuple[Any, Job]](), count()
    while True:
        while not (running and arrivals.empty()):
            job, config = arrivals.get(), pipeline.get_config()
            config.max_new_tokens, config.do_sample = job.max_tokens, False
            config.num_assistant_tokens = drafts
            prompt = openvino.Tensor(np.array([job.prompt], np.int64))
            running.append((pipeline.add_request(next(ids), prompt, config), job))
        pipeline.step()
        for handle, job in list(running):
            while handle.can_read():
                job.deliver([t for output in handle.read().values() for t in output.generated_ids])
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                job.deliver(None)
                running.remove((handle, job))


def application(folder: str, draft: str | None, threads: int) -> FastAPI:
    app, tokenizer, arrivals = FastAPI(), AutoTokenizer.from_pretrained(folder), SimpleQueue[Job]()
    scheduler, properties = genai.SchedulerConfig(), {"INFERENCE_NUM_THREADS": threads}
    scheduler.cache_size, scheduler.enable_prefix_caching = _CACHE_GB, True
    if draft:
        properties["draft_model"] = genai.draft_model(draft, "CPU", **properties)
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
    Thread(
        target=step_for_ever, args=(pipeline, arrivals, _DRAFTS if draft else 0), daemon=True
    ).start()

    async def events(body: dict[str, Any]) -> AsyncIterator[str]:
        loop, steps = asyncio.get_running_loop(), asyncio.Queue[list[int] | None]()
        prompt = tokenizer.apply_chat_template(
            body["messages"], add_generation_prompt=True, return_dict=True
        )
        deliver = lambda tokens: loop.call_soon_threadsafe(steps.put_nowait, tokens)  # noqa: E731
        arrivals.put(Job(prompt["input_ids"], body["max_tokens"], deliver))
        answer, sent = list[int](), 0
        while (tokens := await steps.get()) is not None:
            answer += tokens
            text = tokenizer.decode(answer, skip_special_tokens=True).rstrip(
                "\N{REPLACEMENT CHARACTER}"
            )
            yield f"data: {json.dumps({'choices': [{'delta': {'content': text[sent:]}}]})}\n\n"
            sent = len(text)
        yield f"data: {json.dumps({'choices': [{'finish_reason': 'stop'}]})}\n\n"

    @app.get("/v1/models")
    def models() -> dict[str, Any]:
        return {"data": [{"id": folder}]}

    @app.post("/v1/chat/completions")
    async def complete(body: dict[str, Any]) -> StreamingResponse:
        return StreamingResponse(events(body), media_type="text/event-stream")

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--draft")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--port", type=int, required=True)
    options = parser.parse_args()
    app = application(options.folder, options.draft, options.threads)
    uvicorn.run(app, host="127.0.0.1", port=options.port)
