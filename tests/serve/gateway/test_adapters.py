"""Adapters, chosen by `model`."""

import shutil

from mercury_serve.protocol.access import digest
from mercury_serve.protocol.messages import Message
from mercury_serve.text.tokenizer import Tokenizer
from tests.support.checkpoints import greedy_answer
from tests.support.servers import HELLO, choice_of, eventually, json_lines, refusal, write_rows


def test_adapters_are_models_from_the_moment_that_they_arrive(serve, llama, adapters, tmp_path):
    folder, peft = adapters
    (place := tmp_path / "place").mkdir()
    server, _ = serve(llama, adapters={"team/legal": folder / "all"}, adapter_dir=place)
    tokenizer = Tokenizer(llama)
    assert refusal(server.chat(model="late"))[:2] == (404, "model_not_found")
    shutil.copytree(folder / "qv", place / "late")
    cards = server.http.get("/v1/models").json()["data"]
    assert {card["id"]: card["parent"] for card in cards} == {
        "tiny": None,
        "team/legal": "tiny",
        "late": "tiny",
    }
    for name, model in (("team/legal", peft["all"]), ("late", peft["qv"])):
        expected = greedy_answer(model, tokenizer.encode_chat([Message(**HELLO[0])]), 12)
        reply = server.chat(model=name, max_tokens=12, temperature=0)
        text = choice_of(reply)["message"]["content"]
        assert (reply.json()["model"], text) == (name, tokenizer.decode(expected).rstrip("\ufffd"))

    rows = write_rows(tmp_path / "in.jsonl", 2, model="late", max_tokens=2)
    file = server.openai.files.create(file=rows, purpose="batch")
    batch = server.openai.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
    )
    output = eventually(lambda: server.openai.batches.retrieve(batch.id).output_file_id)
    lines = json_lines(server.openai.files.content(output).text)
    assert [line["response"]["body"]["model"] for line in lines] == ["late"] * 2


def test_a_name_is_never_a_path_and_a_broken_adapter_fails_alone(serve, llama, adapters, tmp_path):
    place = shutil.copytree(adapters[0], tmp_path / "place")
    (place / "qv" / "adapter_model.safetensors").write_bytes(b"cut")
    server, _ = serve(llama, adapter_dir=place)
    for name in ("../place/all", str(place / "all"), "all/", ".", "a\0b", "x" * 999):
        assert server.chat(model=name).status_code in (400, 404), name
    broken = server.chat(model="qv")
    assert refusal(broken) == (400, "invalid_adapter", "model")
    assert str(tmp_path) not in broken.text
    assert server.chat(model="all", max_tokens=1).status_code == 200


def test_a_key_may_be_held_to_one_adapter(serve, llama, adapters):
    key = {"name": "k", "sha256": digest(b"k"), "models": ["qv"]}
    server, _ = serve(llama, adapter_dir=adapters[0], keys=[key])
    server.http.headers["authorization"] = "Bearer k"
    statuses = [server.chat(model=name, max_tokens=1).status_code for name in ("qv", "all", "tiny")]
    assert statuses == [200, 404, 404]
