import json
import shutil
from contextlib import ExitStack

import pytest

from mercury_serve.config import Settings
from mercury_serve.replica.loading import load_engine, start_async_engine
from mercury_serve.text.model_text import ModelText
from mercury_serve.text.vocabulary import stand_in_vocabulary
from tests.support.goldens import GOLDENS, MASK
from tests.support.servers import serving


def with_tokenizer(family, folder):
    """Copies a golden model and adds a byte tokenizer, in which the mask token is not marked special."""
    shutil.copytree(GOLDENS / family, folder)
    described = json.loads(stand_in_vocabulary(MASK, ()).to_str())
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    described["added_tokens"] = [{"id": MASK, "content": "<mask>", **flags}]
    (folder / "tokenizer.json").write_text(json.dumps(described))
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    if family == "llada22_moe":  # Its files name no end-of-text token.
        (folder / "generation_config.json").write_text('{"eos_token_id": 249}')
    return folder


@pytest.fixture
def serve(request, tmp_path):
    with ExitStack() as servers:

        def start(name, behind=None, **options):
            if name in ("gemma", "converted"):
                folder = request.getfixturevalue(name)
                folder = folder[0] if name == "gemma" else folder
            else:
                folder = (
                    name if not isinstance(name, str) else with_tokenizer(name, tmp_path / name)
                )
            if name in (
                "fast_dllm_v2",
                "llada2_moe",
                "llada22_moe",
            ):  # Their files name no mask token.
                options["mask_token_id"] = MASK
            if name == "llada2_moe":
                options.setdefault("token_editing", False)
            settings = Settings(
                model=str(folder), served_model_name="tiny", precision="fp32", **options
            )
            text = ModelText.load(settings)
            engine = load_engine(settings, text)
            return servers.enter_context(
                serving(settings, text, start_async_engine(engine, settings, text), behind)
            ), engine

        yield start
