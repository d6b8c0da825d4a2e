"""Downloads models from the Hugging Face Hub, and knows which files a model's folder holds."""

import os
from contextlib import suppress
from pathlib import Path

from mercury_engines.errors import MercuryError
from mercury_engines.files import read_json, require_writable
from mercury_engines.models.config import is_drafter

QUANTISATION, QUANTISED_WEIGHTS = "quantisation.json", "quantised.safetensors"
METADATA = ["*.json", "*.jinja", "merges.txt"]
NO_GGUF = (
    "GGUF files are not supported; use the safetensors model that this was made from, with precision "
    "int8 or int4, or its AWQ, GPTQ or compressed-tensors version"
)
_OPTIONAL_FILES = (
    "generation_config.json", "chat_template.jinja", "model.safetensors.index.json", QUANTISATION,
    "special_tokens_map.json", "added_tokens.json", "merges.txt", "vocab.json", "tokenizer.json",
    "tokenizer_config.json",
)  # fmt: skip
_UNWANTED = ["*/*"]  # Subfolders hold copies for other runtimes.


class NotDownloadedError(MercuryError):
    """The model is not in the cache, and the caller forbade fetching it."""


def download(repo: str, revision: str | None, *, weights: bool, offline: bool) -> Path:
    """Returns the snapshot's folder. A complete cached copy is used without contacting the hub."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import constants, snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import HfHubHTTPError

    try:
        for name in ("config.json", "mercury.json"):
            cached = try_to_load_from_cache(repo, name, revision=revision)
            if isinstance(cached, str) and _is_complete(Path(cached).parent, weights):
                return Path(cached).parent
        if offline:
            raise NotDownloadedError(f"{repo} is not in the model cache")
        require_writable(Path(constants.HF_HUB_CACHE), "set HF_HOME to a writable folder")
        wanted = METADATA + ["*.safetensors"] * weights
        try:
            folder = snapshot_download(
                repo, revision=revision, allow_patterns=wanted, ignore_patterns=_UNWANTED
            )
        except HfHubHTTPError:  # Some mirrors serve single files, but list none.
            return _download_by_name(repo, revision, weights)
        return Path(folder)
    except MercuryError:
        raise
    except Exception as error:  # The hub client also lets its HTTP library's errors through.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise MercuryError(
            f"{repo} is not a folder, is not in the model cache and could not be downloaded: {reason}"
        ) from error


def _download_by_name(repo: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    folder = Path(hf_hub_download(repo, "config.json", revision=revision)).parent
    # Every other file comes from the same commit. The tokenizer is last, as it marks the copy complete.
    for name in _OPTIONAL_FILES:
        with suppress(RemoteEntryNotFoundError):
            hf_hub_download(repo, name, revision=folder.name)
    for path in weight_files(folder) if weights else ():
        hf_hub_download(repo, path.name, revision=folder.name)
    return folder


def hub_snapshot(folder: Path) -> tuple[str, str] | None:
    """Returns the hub id and commit of a folder in the hub's cache, or None for any other folder."""
    repository = folder.parent.parent.name
    if folder.parent.name != "snapshots" or not repository.startswith("models--"):
        return None
    return repository.removeprefix("models--").replace("--", "/", 1), folder.name


def require_config(folder: Path) -> None:
    """Names the format of a folder that holds a model which cannot be read."""
    if (folder / "config.json").exists():
        return
    if any(folder.glob("*.gguf")) or "gguf" in folder.parent.parent.name.lower():
        raise MercuryError(f"{folder}: {NO_GGUF}")
    if (folder / "params.json").exists():
        raise MercuryError(
            f"{folder} is in Meta's or Mistral's own format; use the model's version for transformers"
        )


def weight_files(folder: Path) -> list[Path]:
    """Returns the safetensors files that a checkpoint should have, whether or not they exist."""
    if (folder / QUANTISATION).exists():
        return [folder / QUANTISED_WEIGHTS]
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]


def _is_complete(folder: Path, weights: bool) -> bool:
    """Whether a cached snapshot has all the files it needs. An interrupted download leaves some out."""

    def has(*names: str) -> bool:
        return all((folder / name).exists() for name in names)

    if has("mercury.json"):
        needed = ["denoiser.safetensors", *[QUANTISED_WEIGHTS] * has(QUANTISATION)]
        return has(*needed) or not weights
    has_tokenizer = has("tokenizer_config.json") and (
        has("tokenizer.json") or has("vocab.json", "merges.txt")
    )
    needs_tokenizer = not is_drafter(read_json(folder / "config.json"))
    return (has_tokenizer or not needs_tokenizer) and (
        not weights or all(path.exists() for path in weight_files(folder))
    )
