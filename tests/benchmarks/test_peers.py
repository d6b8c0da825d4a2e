"""The arithmetic and the rules of `make bench`. Its timings are no test's business."""

import json
from contextlib import nullcontext

import gguf
import psutil
import pytest
import torch

from benchmarks.peers import report
from benchmarks.peers.contest import Contest, Turn, Workload
from benchmarks.peers.entrants import LITE, Entrant
from benchmarks.peers.weights import write_gguf
from benchmarks.servers import Server
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from mercury_serve.config import Settings
from mercury_serve.text.model_text import ModelText
from tests.support.checkpoints import EOS, edit_json


def turn(entrant, number, rate, seconds=1.0):
    place = {"contest": report.PEERS, "data": "d", "clients": 1, "weights": "m, 8"}
    figures = {"seconds": seconds, "tokens_per_second": rate, "first_token_ms": 5, "megabytes": 9}
    return Turn(round=number, entrant=entrant, is_peer=entrant != LITE, **place, **figures)


def test_each_round_is_compared_with_its_fastest_peer(tmp_path):
    rates = {
        LITE: [90, 100, 40],
        "llama": [30, 20, 10],
        "llama, n-grams": [10, 50, None],
        "OpenVINO": [None],
    }
    turns = [turn(name, *each) for name, rounds in rates.items() for each in enumerate(rounds)]
    assert (
        "| m, 8, d, 1 | 90.0 | 30.0 (n-grams) | under 10 | **3.00** (2.00-4.00) |"
        in report.table(turns)
    )
    report.plot(turns, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def workload(tmp_path):
    rows = (json.dumps({"prompt": f"Question {number}"}) for number in range(74))
    (tmp_path / "d.jsonl").write_text("\n".join(rows))
    return Workload(tmp_path / "d.jsonl", 1, 64, 6)


def test_all_get_the_same_fresh_rows_and_a_slow_peer_drops_out(workload, monkeypatch):
    rates, asked = {LITE: 10, "fast": 100, "slow": 50}, {}

    def take_turn(self, entrant, server, workload, number, rows, limit):
        asked.setdefault(entrant.name, []).extend(row.question for row in rows)
        return turn(entrant.name, number, rates[entrant.name])

    monkeypatch.setattr(Contest, "_turn", take_turn)
    monkeypatch.setattr(Contest, "_warm_up", lambda *_: None)
    monkeypatch.setattr("benchmarks.peers.contest.paused", lambda _: nullcontext())
    contest = Contest("", "", [Entrant(name, [], name != LITE) for name in rates], None, None)
    assert len(list(contest._rounds(workload, 3, dict.fromkeys(rates)))) == 7
    assert asked[LITE] == asked["fast"]
    assert (len(set(asked[LITE])), asked["slow"]) == (18, asked[LITE][:6])


def test_a_turn_counts_the_tokens_of_the_text(llama, serve_script, workload):
    endpoint, _ = serve_script([*b"four", EOS])
    contest = Contest("", "", [], ModelText.load(Settings(model=str(llama))), None)
    server = Server(f"http://127.0.0.1:{endpoint.port}", psutil.Process())
    done = contest._turn(
        Entrant(LITE, []), server, workload, 0, contest._fresh_rows(workload), None
    )
    assert done.tokens_per_second * done.seconds == pytest.approx(6 * 4)


def test_llama_cpp_gets_the_same_weights_with_neighbours_rotated_together(llama_copy, tmp_path):
    edit_json(llama_copy / "tokenizer_config.json", bos_token="a", eos_token="b")
    edit_json(llama_copy / "config.json", rope_theta=10000)
    tokenizer = json.loads((llama_copy / "tokenizer.json").read_text())
    edit_json(llama_copy / "tokenizer.json", model=tokenizer["model"] | {"merges": [["a", "b"]]})
    write_gguf(model := Model(locate(llama_copy)), 8, tmp_path / "m.gguf")
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    q = stored["blk.1.attn_q.weight"]
    expected = model.read("layers.1.qkv.weight")[[16, 24, 17, 25]]
    found = torch.tensor(gguf.dequantize(q.data, q.tensor_type)[16:20])
    torch.testing.assert_close(found, expected, atol=0.005, rtol=0)
    assert len(stored) == 2 + 3 * 9
