"""Runs many requests through an engine, to have it write or read."""

from collections.abc import Iterator, Sequence
from itertools import islice

from mercury_engines.convert.threads import threads_beside
from mercury_engines.engine import Engine
from mercury_engines.sampling import Sampling
from mercury_engines.state.request import EngineRequest, Probe, StepOutput

_MAX_IN_FLIGHT = 128


def run_all(
    engine: Engine, requests: Sequence[EngineRequest]
) -> Iterator[tuple[str, list[StepOutput]]]:
    """Yields each request's id and outputs as it ends. Those that share a prefix run together."""
    waiting = iter(sorted(requests, key=lambda request: list(request.prompt)))
    running: dict[str, list[StepOutput]] = {}
    with threads_beside(engine):
        while True:
            for request in islice(waiting, _MAX_IN_FLIGHT - len(running)):
                running[engine.loop.add(request).request.id] = []
            if not running:
                return
            for output in engine.loop.step():
                if output.error:
                    raise output.error
                running[output.request_id].append(output)
                if output.finish_reason:
                    yield output.request_id, running.pop(output.request_id)


def agreement(
    engine: Engine, prompts: Sequence[Sequence[int]], answers: Sequence[Sequence[int]]
) -> float:
    """Returns the share of the answers' tokens that the model would have chosen after the same text."""
    requests = []
    for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        probe = Probe([(at, [token]) for at, token in enumerate(answer, len(prompt))])
        tokens, sampling = [*prompt, *answer[:-1]], Sampling(max_new_tokens=1)
        requests.append(EngineRequest(str(index), tokens, sampling, probe=probe))
    ranks = [
        score.rank for _, outputs in run_all(engine, requests) for (score,) in outputs[-1].readings
    ]
    return round(ranks.count(1) / len(ranks), 4)
