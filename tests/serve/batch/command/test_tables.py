"""Jobs as data teams run them: parts in, a template, typed columns and labels, and parts out."""

import gzip
import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from mercury_engines import MercuryError, RequestError
from mercury_serve import LLM, GenerationStage, SamplingParams
from mercury_serve.batch.command import files, sinks
from mercury_serve.batch.command.files import StoragePath
from mercury_serve.offline.columns import AnswerColumns, arrow_table
from mercury_serve.offline.rows import Outcome
from mercury_serve.offline.task import RowTask
from tests.support.batch_jobs import Echo, answers, job_for, mercury
from tests.support.servers import HELLO, json_lines, loopback_only, saying

ROOT = Path(__file__).parents[4]


def folder_of(tmp_path, parts):
    for name, data in parts.items():
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        parquet.write_table(data, path) if isinstance(data, pyarrow.Table) else path.write_bytes(
            data
        )
    return tmp_path / "in"


def rows_of(tmp_path, source, **layout):
    job_for(source, tmp_path / "out.jsonl", **layout).run(Echo())
    return json_lines((tmp_path / "out.jsonl").read_text())


def packed(data, codec):
    return pyarrow.compress(data, codec, asbytes=True)


def test_parts_as_they_lie_give_what_one_clean_file_would(tmp_path):
    parts = {
        "part-1.csv.gz": gzip.compress("id,prompt\r\n1,é\r\n".encode("utf-8-sig"))
        + gzip.compress(b"2,b\r\n"),
        "part-2.CSV.ZST": packed("Prompt;ID\nc;3\n".encode("utf-16"), "zstd"),
        "part-3.csv": b"id,prompt\n",
        "part-4.jsonl": b"",
        "part-10.jsonl.lz4": packed(b'{"id": "4", "prompt": "d"}', "lz4"),
        "sub/last.snappy.parquet": pyarrow.table({"id": ["5"], "prompt": ["e"]}),
        **dict.fromkeys(
            ["_SUCCESS", ".part-1.csv.gz.crc", "~$open.xlsx", "_temporary/0.csv"], b"x"
        ),
    }
    clean = answers(tmp_path, "id,prompt\n1,é\n2,b\n3,c\n4,d\n5,e\n".encode())
    job_for(folder_of(tmp_path, parts), tmp_path / "in" / "out.jsonl").run(Echo())
    assert json_lines((tmp_path / "in" / "out.jsonl").read_text()) == clean
    counts, _ = job_for(tmp_path / "in", tmp_path / "in" / "out.jsonl").run(Echo())
    assert counts["rows_reused"] == 5  # Its own output and state are not taken for new parts.


def test_a_glob_in_a_store_and_hives_folders(tmp_path):
    for name in ("day=1/a.csv", "day=2%2F3/a.csv", "day=4/a.txt"):
        StoragePath.of(f"memory://globbed/{name}").write(b"prompt\nx\n")
    assert [row["day"] for row in rows_of(tmp_path, "memory://globbed/*/*.csv")] == ["1", "2/3"]


def test_parquet_parts_keep_their_types_which_may_differ_in_width(tmp_path):
    parts = {
        "k=a/0.parquet": pyarrow.table(
            {"prompt": ["x"], "n": pyarrow.array([1], "int8"), "note": [None]}
        ),
        "k=b/0.parquet": pyarrow.table({"note": ["hm"], "n": [2**40], "prompt": ["y"]}),
    }
    job_for(folder_of(tmp_path, parts), tmp_path / "out.parquet").run(Echo())
    table = parquet.read_table(tmp_path / "out.parquet", columns=["n", "note", "k", "response"])
    assert table.to_pydict() == {
        "n": [1, 2**40],
        "note": [None, "hm"],
        "k": ["a", "b"],
        "response": ["x", "y"],
    }


@pytest.mark.parametrize(
    ("parts", "layout", "cause"),
    [
        (
            {"a.csv": b"prompt,city\nx,y", "b.csv": b"prompt\nx"},
            {},
            "a.csv has 'city', and b.csv does not",
        ),
        ({"a.jsonl": b'{"prompt": "x"}', "b.jsonl": b'{"text": "x"}'}, {}, "columns differ"),
        (
            {f"{n}.parquet": pyarrow.table({"prompt": ["x"], "n": [n]}) for n in (1, "a")},
            {},
            "columns differ",
        ),
        (
            {"a.csv": b"subject,body\nx,y"},
            {"template": "{subject} {bdy}"},
            "'bdy', but the columns are subject, body",
        ),
        (
            {"a.csv": b"subject\nx"},
            {"template": "{text}"},
            "no header has a column named text; check --template",
        ),
        (
            {"a.csv": b"id,prompt\n1,x", "b.csv": b"id,prompt\n1,y"},
            {},
            "a.csv, line 2 and b.csv, line 2",
        ),
        (
            {"a.csv.gz": gzip.compress(b"prompt\n" + b"x\n" * 999)[:-12]},
            {},
            "cannot read .*a.csv.gz",
        ),
        ({"a.csv": b"prompt\nx", "notes.txt": b"x"}, {}, "notes.txt, whose format is unknown"),
        ({"_SUCCESS": b""}, {}, "no file to read"),
    ],
)
def test_an_input_that_cannot_be_used_is_refused_before_any_work(tmp_path, parts, layout, cause):
    with pytest.raises(MercuryError, match=cause):
        job_for(folder_of(tmp_path, parts), tmp_path / "out.csv", **layout).run(echo := Echo())
    assert echo.asked == []


def test_a_templates_values_stay_text(tmp_path):
    turns = '[{"role": "system", "content": "x"}]'
    rows = [{"Ticket Subject": "{body}", "body": turns}, {"Ticket Subject": 7, "body": None}]
    data = "\n".join(map(json.dumps, rows)).encode()
    found = answers(tmp_path, data, "in.jsonl", template="{body} {{{ticket subject}}}")
    assert [row["response"] for row in found] == [turns + " {{body}}", " {7}"]


def test_a_limit_reads_no_further_than_it_needs(tmp_path):
    parts = {"a.csv": b"prompt\n1\n2", "b.csv": b"prompt\n3\n4", "c.csv.gz": b"damaged"}
    assert [row["response"] for row in rows_of(tmp_path, folder_of(tmp_path, parts), limit=3)] == [
        *"123"
    ]


@pytest.mark.parametrize("place", ["disk", "store"])
def test_a_folder_of_parts_resumes_and_is_marked_only_when_whole(tmp_path, monkeypatch, place):
    monkeypatch.setattr(sinks, "PARQUET_ROWS", 2)
    monkeypatch.setattr(sinks, "PART_CHUNKS", 2)
    monkeypatch.setattr(files, "RENEW_SECONDS", 0.05)
    source = folder_of(tmp_path, {"a.csv": "\n".join(["prompt", *"abcdefghi"]).encode()})
    job = job_for(source, f"{tmp_path}/out/" if place == "disk" else "memory://parts/out/")
    with pytest.raises(KeyboardInterrupt):
        job.run(Echo(limit=4))
    with monkeypatch.context() as patch:
        write, left = sinks._write_parquet, iter([True, False])
        patch.setattr(
            sinks, "_write_parquet", lambda *given: write(*given) if next(left) else 1 / 0
        )
        with pytest.raises(ZeroDivisionError):
            job.run(Echo())
    assert job.output.size is None
    assert job.run(Echo())[0]["rows_reused"] == 9
    names = [Path(each.path).name for each in job.output.path.children()]
    assert names == ["_SUCCESS", *(f"part-0000{n}.parquet" for n in range(3))]
    table = parquet.read_table(job.output.path.path, filesystem=job.output.path.system)
    assert table["response"].to_pylist() == [*"abcdefghi"]
    replace(job, layout=replace(job.layout, limit=1), overwrite=True).run(Echo())
    assert len(job.output.path.children()) == 2


@pytest.mark.parametrize(("fields", "asked"), [({}, 4), ({"temperature": 0}, 2), ({"seed": 0}, 2)])
def test_equal_rows_are_answered_once_only_if_they_are_deterministic(tmp_path, fields, asked):
    source = folder_of(tmp_path, {"a.csv": b"id,prompt\n1,a\n2,b\n3,a\n4,a"})
    job = replace(job_for(source, tmp_path / "out.jsonl"), task=RowTask(fields=fields))
    with pytest.raises(KeyboardInterrupt):
        job.run(Echo(limit=1))
    job.run(rest := Echo())
    assert 1 + len(rest.asked) == asked
    assert [row["response"] for row in json_lines((tmp_path / "out.jsonl").read_text())] == [
        *"abaa"
    ]


def test_a_schemas_properties_become_typed_columns():
    properties = {
        "count": {"type": "integer"},
        "huge": {"type": "integer"},
        "amount": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "urgent": {"type": ["boolean", "null"]},
        "city": {"$ref": "#/$defs/City"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "error": {"type": "object"},
    }
    task = RowTask(schema={"properties": properties, "$defs": {"City": {"enum": ["Nice"]}}})
    answer = {
        "count": 1,
        "huge": 10**30,
        "amount": 2,
        "city": "Nice",
        "tags": ["a"],
        "error": {"a": 1},
    }
    choice = {"text": json.dumps(answer), "finish_reason": "stop"}
    body = {"choices": [choice], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}
    columns = AnswerColumns(task, ["City"])
    table = arrow_table([columns.of(Outcome(200, body))], columns.schema)
    assert [(each.name, str(each.type), table[each.name][0].as_py()) for each in table.schema][
        :7
    ] == [
        ("count", "int64", 1),
        ("huge", "int64", None),
        ("amount", "double", 2.0),
        ("urgent", "bool", None),
        ("mercury_city", "string", "Nice"),
        ("tags", "list<item: string>", ["a"]),
        ("mercury_error", "string", '{"a": 1}'),
    ]


@pytest.mark.default_model
def test_the_guides_first_example(tmp_path, monkeypatch):
    script = re.search(r"```sh\n(.*?)```", (ROOT / "docs" / "batch.md").read_text(), re.DOTALL)[1]
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    mercury(*shlex.split(script.replace("\\\n", ""))[1:])
    table = parquet.read_table("sorted.parquet")
    assert [str(table[name].type) for name in ("probability", "urgent", "amount")] == [
        "double",
        "bool",
        "double",
    ]
    assert set(table["label"].to_pylist()) <= {"card", "refund", "password"}
    assert min(table["probability"].to_pylist()) > 1 / 3
    assert (len(table), table["error"].null_count, table["urgent"].null_count) == (6, 6, 0)


def test_a_dry_run_shows_prompts_and_counts_and_writes_nothing(converted, tmp_path):
    source = folder_of(tmp_path, {"a.csv": b"text\n<|im_end|>\nb\nb"})
    command = [
        "batch",
        source,
        tmp_path / "out.csv",
        "--model",
        converted,
        "--template",
        "Q: {text}",
    ]
    command += ["--precision", "fp32", "--set", "top_k=1", "--max-tokens", 2, "--json"]
    report = json.loads(mercury(*command, "--dry-run").stdout)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
    assert report["first_prompts"][1] == "<|im_start|>user\nQ: b<|im_end|>\n<|im_start|>assistant\n"
    assert (report["rows"], report["rows_to_answer"], report["rows_tried_that_failed"]) == (3, 2, 0)
    assert json.loads(mercury(*command).stdout)["prompt_tokens"] == report["prompt_tokens"]
    with pytest.raises(Exception, match="top_q is not supported"):
        mercury(*command, "--set", "top_q=1")


def test_the_library_takes_text_and_agrees_with_the_stage(converted):
    with LLM(converted, dtype="float32", max_num_seqs=2) as llm:
        params = SamplingParams(temperature=0, max_tokens=4)
        first, second, third = llm.chat([HELLO, saying("Bye"), HELLO], params)
        assert (first.prompt, first.response["id"]) == (HELLO, third.response["id"])
        (chosen,) = llm.generate("Pick:", {"guided_choice": ["yes"], "n": 2})
        assert [output.text for output in chosen.outputs] == ["yes", "yes"]
        (chances,) = llm.classify("Hello", ["a", "b"])
        with pytest.raises(RequestError, match="prompt 1: top_p"):
            llm.generate(["a", "b"], [{}, {"top_p": 7}])
    with pytest.raises(MercuryError, match="closed"):
        llm.generate("a")

    options = {"template": "{text}", "settings": {"precision": "fp32"}}
    table = pyarrow.table({"text": ["Hello", "Bye", None]})
    written = GenerationStage(converted, fields=params, **options)(table)
    assert written["response"].to_pylist() == [first.outputs[0].text, second.outputs[0].text, None]
    assert written["error"][2].as_py() == "the row has no text"
    labelled = GenerationStage(converted, choices=["a", "b"], **options)(
        {"text": table["text"].to_numpy()}
    )
    assert labelled.column_names == ["text", "label", "probability", "prompt_tokens", "error"]
    assert (labelled["label"][0].as_py(), labelled["probability"][0].as_py()) == pytest.approx(
        next(iter(chances.items()))
    )


_PIPELINE = """
import sys
from mercury_serve import GenerationStage
from mercury_serve.config import Settings
from mercury_serve.deploy.cluster import connect_ray

with connect_ray([Settings()]):
    import ray

    options = {"model": sys.argv[1], "template": "{subject}: {body}", "choices": ["card", "refund"]}
    pool = ray.data.ActorPoolStrategy(min_size=1, max_size=2)
    tickets = ray.data.read_csv("examples/inbox").materialize()
    stage = {"fn_constructor_kwargs": options, "compute": pool, "batch_size": 3, "num_cpus": 1}
    tickets.map_batches(GenerationStage, **stage).write_parquet(sys.argv[2])
"""


@pytest.mark.ray
@pytest.mark.slow
def test_the_stage_runs_in_a_ray_data_pipeline(llama, tmp_path):
    with loopback_only():
        subprocess.run([sys.executable, "-c", _PIPELINE, llama, tmp_path], cwd=ROOT, check=True)
    table = parquet.read_table(tmp_path)
    assert sorted(table["id"].to_pylist()) == [f"T-{number}" for number in range(1, 7)]
    assert set(table["label"].to_pylist()) <= {"card", "refund"}
