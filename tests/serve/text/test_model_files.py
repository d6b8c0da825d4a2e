"""Published models' own configs, indexes, templates and vocabularies, without their weights.

The files are not in this repository. They are read from `../shared/data`, or from the folder that
`MERCURY_TEST_MODEL_FILES` names, which has a subfolder for each model.
"""

import json
import math
import os
import re
import shutil
from pathlib import Path

import pytest
from tokenizers import AddedToken

from mercury_engines.models.config import is_drafter, parse_config, read_config
from mercury_engines.models.decoder import decoder_shapes
from mercury_engines.models.dflash import dflash_shapes
from mercury_engines.models.dflash_config import read_dflash_config
from mercury_engines.models.tokens import read_added_tokens
from mercury_engines.models.weights.checkpoint import stored_names
from mercury_serve.config import Settings
from mercury_serve.protocol.messages import Message, Tool
from mercury_serve.protocol.requests import ChatRequest
from mercury_serve.replica.structured_output import CompiledGrammar, GrammarConstraint, TokenTable
from mercury_serve.text.grammar.builder import Markup, constraint_for
from mercury_serve.text.model_text import ModelText
from mercury_serve.text.output_parser import OutputParser
from mercury_serve.text.prompts import chat_prompt
from mercury_serve.text.tokenizer import Tokenizer
from mercury_serve.text.vocabulary import stand_in_vocabulary
from tests.support.checkpoints import edit_json

DATA = Path(__file__).resolve().parents[3].parent / "shared/data"
ROOT = Path(os.environ.get("MERCURY_TEST_MODEL_FILES") or DATA / "model-files")
FOLDERS = sorted(path.parent for path in ROOT.glob("*/config.json"))
DRAFTERS = [f for f in FOLDERS if is_drafter(json.loads((f / "config.json").read_text()))]
MODELS = [folder for folder in FOLDERS if folder not in DRAFTERS]
INDEXED = [folder for folder in MODELS if (folder / "model.safetensors.index.json").exists()]
CHATS = [
    f
    for f in MODELS
    if (f / "tokenizer_config.json").exists() or (f / "chat_template.jinja").exists()
]
GEMMA_TOKENS = {
    "<|tool>": 46, "<tool|>": 47, "<|tool_call>": 48, "<tool_call|>": 49, "<|tool_response>": 50,
    "<tool_response|>": 51, '<|"|>': 52, "<|think|>": 98, "<|channel>": 100, "<channel|>": 101,
    "<eos>": 1, "<|turn>": 105, "<turn|>": 106,
}  # fmt: skip
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "clock", "description": "Tells", "parameters": CITY}}
]
QUESTION = {"role": "user", "content": "What time is it?"}

pytestmark = pytest.mark.skipif(not FOLDERS, reason=f"{ROOT} has no published models' files")


def each(folders):
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """Loads a model from a folder with a meaningless name. One with no vocabulary gets a made-up one."""
    loaded = {}

    def load(folder):
        if folder not in loaded:
            copy = tmp_path_factory.mktemp("files") / "model"
            shutil.copytree(folder, copy, copy_function=shutil.copyfile)
            copy.chmod(0o700)
            if not (copy / "vocab.json").exists():
                make_up_vocabulary(copy)
            loaded[folder] = ModelText.load(Settings(model=str(copy)), weights=False)
        return loaded[folder]

    return load


def make_up_vocabulary(folder):
    config = read_config(folder)
    added = GEMMA_TOKENS if config.family.gemma else read_added_tokens(folder)
    stops = {
        text: 1000 + at for at, text in enumerate(config.decoding.stop_texts) if text not in added
    }
    added = added | stops
    described = json.loads(stand_in_vocabulary(config.vocab_size, set(added.values())).to_str())
    flags = AddedToken(special=True).__getstate__()
    described["model"]["vocab"] |= added
    described["added_tokens"] = [flags | {"id": at, "content": text} for text, at in added.items()]
    (folder / "tokenizer.json").write_text(json.dumps(described))


def prompt_of(model, messages, **fields):
    request = ChatRequest.parse({"model": "m", "messages": messages, **fields})
    return request, chat_prompt(request, model)


@each(MODELS)
def test_the_config_gives_a_model_of_billions_of_weights(folder):
    assert 1.5e9 < sum(map(math.prod, decoder_shapes(read_config(folder)).values())) < 35e9


@each(INDEXED)
def test_every_tensor_of_the_index_is_read_and_their_sizes_add_up(folder):
    config, index = (
        read_config(folder),
        json.loads((folder / "model.safetensors.index.json").read_text()),
    )
    shapes = decoder_shapes(config)
    assert {part for name in shapes for part in stored_names(config, name)} == set(
        index["weight_map"]
    )
    assert 2 * sum(map(math.prod, shapes.values())) == pytest.approx(
        index["metadata"]["total_size"], 1e-6
    )


@each(DRAFTERS)
def test_a_drafter_fits_a_target_of_its_sizes(folder):
    stored = json.loads((folder / "config.json").read_text())
    sizes = {
        "architectures": ["Qwen3ForCausalLM"],
        "num_hidden_layers": stored["num_target_layers"],
    }
    config = read_dflash_config(folder, parse_config(stored | sizes))
    assert (config.target_states, config.num_drafts) == ((2, 10, 18, 26, 34), 15)
    assert 0.5e9 < sum(map(math.prod, dflash_shapes(config).values())) < 1.1e9


@each(CHATS)
def test_a_turn_ends_with_a_stop_token_that_a_user_cannot_type(folder, texts):
    model = texts(folder)
    stops, turns = (
        model.limits.stop_token_ids,
        [QUESTION, {"role": "assistant", "content": "Late."}],
    )
    whole = prompt_of(model, [*turns, QUESTION])[1].ids
    begun = prompt_of(model, turns, continue_final_message=True)[1].ids
    assert model.tokenizer.decode(begun, with_control=True).endswith("Late.")
    after = model.tokenizer.decode(whole, with_control=True).partition("Late.")[2]
    names = [
        name for name in model.tokenizer.names([*stops, model.limits.mask_token_id or 0]) if name
    ]
    assert after.startswith(tuple(names))
    typed = prompt_of(model, [QUESTION | {"content": "".join(names)}])[1].ids
    plain = prompt_of(model, [QUESTION])[1].ids
    assert [t for t in typed if t in stops] == [t for t in plain if t in stops]


@each([folder for folder in CHATS if not folder.name.startswith("LLaDA-")])
def test_the_calls_that_its_template_writes_pass_the_grammar_and_are_parsed(folder, texts):
    model = texts(folder)
    tokenizer, form = model.tokenizer, model.tokenizer.chat_format
    assert tokenizer.is_native(form)
    calls = [
        {"id": city, "function": {"name": "clock", "arguments": {"city": city}}}
        for city in ("Oslo", "Rome")
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "9:00"} for call in calls]
    turns = [QUESTION, {"role": "assistant", "tool_calls": calls}, *results]
    chat = tokenizer.decode(prompt_of(model, turns, tools=TOOLS)[1].ids).partition(
        QUESTION["content"]
    )[2]
    said = re.search(f"(?s){re.escape(form.call.open)}.*{re.escape(form.call.close)}", chat)[0]

    request, prompt = prompt_of(model, [QUESTION], tools=TOOLS, tool_choice="required")
    markup = Markup(form, tokenizer.added_ids, True)
    grammar, _ = constraint_for(None, request, prompt.thinking, markup)
    constraint = GrammarConstraint(CompiledGrammar(grammar, TokenTable(tokenizer, model.limits)))
    for token in tokenizer._base.encode(said).ids:
        constraint.accept(token)
    assert constraint.mask()[sorted(model.limits.stop_token_ids)].all()
    parts = OutputParser("start", ["clock"], form=form).push(said, final=True)
    assert [json.loads(p.text) for p in parts if p.channel == "arguments"] == [
        call["function"]["arguments"] for call in calls
    ]


@each([folder for folder in CHATS if "gemma" in folder.name])
def test_gemma_stops_after_its_calls_and_goes_on_reasoning_after_a_result(folder, texts):
    model, call = texts(folder), {"id": "1", "function": {"name": "clock", "arguments": {}}}
    assert GEMMA_TOKENS["<|tool_response>"] in model.limits.stop_token_ids
    turns = [
        QUESTION,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "9:00"},
    ]
    thinking = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}}
    assert prompt_of(model, turns, **thinking)[1].thinking == "begun"
    assert prompt_of(model, turns[:1], **thinking)[1].thinking == "optional"


@each([folder for folder in CHATS if folder.name.startswith("Dream")])
def test_an_added_token_that_is_marked_ordinary_is_text(folder, texts):
    tokenizer = texts(folder).tokenizer
    ids = [tokenizer.added_ids[text] for text in ("<|fim_prefix|>", "<|im_start|>")]
    assert tokenizer.decode(ids) == "<|fim_prefix|>"


@each([folder for folder in CHATS if folder.name.startswith("SDAR")])
def test_the_authors_sampling_defaults_apply(folder, texts):
    assert texts(folder).sampling_defaults == {"temperature": 0.6, "top_k": 20, "top_p": 0.95}


def template_of(folder):
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text()
    path = folder / "tokenizer_config.json"
    return path.exists() and json.loads(path.read_text()).get("chat_template")


@each([folder for folder in sorted(DATA.glob("*model-files/*/")) if template_of(folder)])
def test_no_turn_of_an_agents_chat_is_refused_or_left_out(folder, llama_copy):
    edit_json(llama_copy / "tokenizer_config.json", bos_token="<|endoftext|>")
    tokenizer = Tokenizer(llama_copy, chat_template=template_of(folder))
    calls = [{"id": name, "function": {"name": "clock"}} for name in "ab"]
    turns = [
        *({"role": role} for role in ("system", "developer", "user", "user")),
        {"role": "assistant", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": name} for name in "ab"),
        *({"role": role} for role in ("user", "assistant", "system", "user", "assistant")),
    ]
    messages = [
        Message.parse(turn if "tool_calls" in turn else turn | {"content": f"Text {at}."})
        for at, turn in enumerate(turns)
    ]
    for chat, is_begun in ((messages[:-1], False), (messages, True)):
        ids = tokenizer.encode_chat(chat, [Tool.parse(TOOLS[0])], continue_final_message=is_begun)
        assert [each.content for each in chat if each.content not in tokenizer.decode(ids)] == []
