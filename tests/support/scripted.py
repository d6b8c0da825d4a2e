"""A model that says what a test tells it to, under the real step loop and the real `verify`."""

import threading
import time

import torch

from mercury_engines.backends.base import Activations, Backend
from mercury_engines.backends.kv_cache import KVCache, gather_pages
from mercury_engines.drafters.base import Draft, Drafter
from mercury_engines.drafters.composite import CompositeDrafter
from mercury_engines.hooks import FULL_WIDTH
from mercury_engines.methods.speculative import SpeculativeDecoding
from mercury_engines.methods.verify import Verify
from mercury_engines.runtime.loop import StepLoop
from mercury_engines.runtime.scheduler import SchedulerConfig
from mercury_engines.state.pages import PageAllocator
from mercury_engines.state.request import Limits
from mercury_serve.control.cost import CostModel
from mercury_serve.control.forecast import ReplicaProfile
from mercury_serve.control.ladder import Ladder
from tests.support.checkpoints import EOS, TURN_START, VOCAB_SIZE

START = [TURN_START, *b"assistant\n"]
"""The script begins after this, as it does at the end of a chat prompt."""
RUNNER_UP = ord("?")
POISON = 0
"""A prompt with this token makes the model compute NaN."""


class ScriptedBackend(Backend):
    """Each token is its own key, so the context is read back from the paged pool."""

    def __init__(self, script, num_pages, page_size):
        self.kv_cache = KVCache([(1, 1)], num_pages, page_size)
        self.script = list(script)
        self.passes = []
        self.head_rows = []
        self.running = threading.Event()
        """Clear it to hang the model."""
        self.running.set()
        self.seconds_per_pass = 0.0
        self.failures = 0

    def next_token(self, context):
        """The script, then its last token for ever."""
        starts = [
            i + len(START)
            for i, t in enumerate(context)
            if t == TURN_START and context[i : i + len(START)] == START
        ]
        said = len(context) - starts[-1] if starts else 0
        return self.script[min(said, len(self.script) - 1)]

    def forward(self, spans):
        self.running.wait()
        time.sleep(self.seconds_per_pass)
        if self.failures:
            self.failures -= 1
            raise RuntimeError("scripted failure")
        self.passes.append([len(span.tokens) for span in spans])
        hidden, kv = [], []
        for span in spans:
            cached = gather_pages(self.kv_cache.layers[0][0], torch.tensor(span.pages))
            keys = cached[: span.num_cached, 0].long().tolist() + list(span.tokens)
            hidden += [[self.next_token(keys[:until])] for until in span.visible_until]
            kv += [[torch.nan if token == POISON else token] * 2 for token in span.tokens]
        return Activations(torch.tensor(hidden).float(), torch.tensor(kv).float())

    def head(self, hidden):
        self.head_rows.append(len(hidden))
        logits = torch.zeros(len(hidden), VOCAB_SIZE)
        logits[:, RUNNER_UP] = 50
        return logits.scatter(1, hidden.long(), 100)


class PerfectDrafter(Drafter):
    def __init__(self, backend, block_size):
        self._backend = backend
        self.block_size = block_size

    def draft(self, works):
        drafts = [Draft() for _ in works]
        for draft, (sequence, decision, _) in zip(drafts, works, strict=True):
            for _ in range(decision.width):
                draft.add(self._backend.next_token(sequence.tokens + draft.tokens))
        return drafts


def scripted_loop(
    script,
    *,
    drafts=7,
    num_pages=512,
    page_size=4,
    max_model_len=512,
    max_sequences=64,
    chunk_size=256,
    kind=StepLoop,
):
    backend = ScriptedBackend(script, num_pages, page_size)
    method = (
        Verify(PerfectDrafter(backend, drafts))
        if drafts
        else SpeculativeDecoding(CompositeDrafter([]))
    )
    limits = Limits(VOCAB_SIZE, max_model_len, frozenset([EOS]))
    allocator, config = (
        PageAllocator(num_pages, page_size),
        SchedulerConfig(max_sequences, chunk_size),
    )
    return kind(backend, method, limits, allocator, config, "scripted")


def scripted_profile(loop):
    """Positions are nearly free, so the controller lets every draft be checked."""
    ladder = Ladder.assumed("verify", 8, loop.method.has_ladder)
    return ReplicaProfile(CostModel((1, 4096), (1e-3, 1.1e-3), 1e-12), ladder, 64, 256)


def run_to_end(loop, policy=FULL_WIDTH):
    """Every update, by request id."""
    updates = {}
    while loop.busy:
        for update in loop.step(policy):
            updates.setdefault(update.request_id, []).append(update)
    return updates


def tokens_of(updates):
    return [token for update in updates for token in update.tokens]


def all_pages_are_back(loop):
    return loop.scheduler.allocator.num_held == 0
