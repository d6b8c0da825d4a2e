"""Downloads models from the Hugging Face Hub, and knows which files a model's folder holds."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from mercury_engines.errors import MercuryError
from mercury_engines.files import read_json, read_optional_json, require_writable
from mercury_engines.models.config import is_drafter
from mercury_engines.models.sources.diffusion import DIFFUSION_WEIGHTS

QUANTISATION, QUANTISED_WEIGHTS = "quantisation.json", "quantised.safetensors"
METADATA = ["*.json", "*.jinja", "merges.txt"]
NO_GGUF = (
    "GGUF files are not supported; use the safetensors model that this was made from, with precision "
    "int8 or int4, or its AWQ, GPTQ or compressed-tensors version"
)
_OPTIONAL_FILES = (
    "generation_config.json", "chat_template.jinja", "model.safetensors.index.json", QUANTISATION,
    "special_tokens_map.json", "added_tokens.json", "merges.txt", "vocab.json", "tokenizer.json",
    "tokenizer_config.json", "hf_quant_config.json", "params.json",
)  # fmt: skip
_FETCHED_LAST = ("mercury.json", "config.json")
"""A snapshot that has one of these has all of its other metadata, however its download ended."""
_DOWNLOADS_AT_ONCE = 8
_TRANSFER_PAUSES = (2, 8, 30)


class NotDownloadedError(MercuryError):
    """The model is not in the cache, and the caller forbade fetching it."""


def download(repo: str, revision: str | None, *, weights: bool, offline: bool) -> Path:
    """Returns the snapshot's folder. A complete cached copy is used without contacting the hub."""
    folder = _cached(repo, revision)
    if folder and _is_complete(folder, weights):
        return folder
    if offline:
        raise NotDownloadedError(f"{repo} is not in the model cache")
    from huggingface_hub import constants

    require_writable(Path(constants.HF_HUB_CACHE), "set HF_HOME to a writable folder")
    try:
        # Weights must match the metadata that is cached, even if the branch has moved since.
        return _fetch(repo, folder.name if folder else revision, weights)
    except MercuryError:
        raise
    except Exception as error:  # The hub client also lets its HTTP library's errors through.
        raise MercuryError(
            f"{repo} is not a folder, is not in the model cache and could not be downloaded: "
            f"{_reason(_root_cause(error), revision)}"
        ) from error


def commit_of(repo: str, revision: str | None) -> str:
    """Returns the commit that `download` would use. The hub is asked only if the cache does not know."""
    if revision and re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    return (_cached(repo, revision) or download(repo, revision, weights=False, offline=False)).name


def _cached(repo: str, revision: str | None) -> Path | None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import try_to_load_from_cache

    for name in _FETCHED_LAST:
        with suppress(ValueError):  # The hub will say what is wrong with the name.
            if isinstance(path := try_to_load_from_cache(repo, name, revision=revision), str):
                return Path(path).parent
    return None


def _fetch(repo: str, revision: str | None, weights: bool) -> Path:
    """Asks for each file by name, since `snapshot_download` needs a listing, which a mirror may not have."""
    from huggingface_hub.errors import EntryNotFoundError

    folder: Path | None = None

    def fetch_if_there(name: str) -> None:
        nonlocal folder
        at = folder.name if folder else revision  # The first file decides the commit of all.
        try:
            folder = _fetch_file(repo, name, at).parent
        except EntryNotFoundError as error:  # A mirror's bare 404 is only its cause.
            response = getattr(_root_cause(error), "response", None)
            if response is None or response.status_code != 404:
                raise

    for name in (*_OPTIONAL_FILES, *_FETCHED_LAST):
        fetch_if_there(name)
    if folder is None:
        cause = "found no config.json; check the name and revision"
        raise MercuryError(f"{repo}: {NO_GGUF if 'gguf' in repo.lower() else cause}")
    if weights:
        shards = [path.name for path in weight_files(folder)]
        shards += _trained_weights(folder)
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(fetch_if_there, shards))
    return folder


def _fetch_file(repo: str, name: str, revision: str | None) -> Path:
    """The client retries while the hub is slow, busy or failing, except for a 5xx in the transfer itself."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError

    for pause in _TRANSFER_PAUSES:
        try:
            return Path(hf_hub_download(repo, name, revision=revision))
        except HfHubHTTPError as error:
            if error.response.status_code < 500:
                raise
        time.sleep(pause)
    return Path(hf_hub_download(repo, name, revision=revision))


def _root_cause(error: BaseException) -> BaseException:
    """The hub client reports most failures as a file that is missing from the cache."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    return error.__cause__ or error if isinstance(error, LocalEntryNotFoundError) else error


def _reason(error: BaseException, revision: str | None) -> str:
    from huggingface_hub import errors

    match error:
        case errors.GatedRepoError():
            return (
                "it is gated; accept its terms on the hub, and set HF_TOKEN to that account's token"
            )
        case errors.RepositoryNotFoundError():
            return "the hub has no such model; check the name, and set HF_TOKEN if it is private"
        case errors.RevisionNotFoundError():
            return f"it has no branch, tag or commit {revision!r}"
    return (str(error).strip() or type(error).__name__).splitlines()[0]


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


def _trained_weights(folder: Path) -> list[str]:
    """Returns the files that `mercury convert` wrote beside the folder's manifest, if it has one."""
    manifest = read_optional_json(folder / "mercury.json")
    if "diffusion" in manifest:
        return [] if manifest["diffusion"].get("is_merged") else [DIFFUSION_WEIGHTS]
    return ["denoiser.safetensors"] if manifest else []


def _is_complete(folder: Path, weights: bool) -> bool:
    """Whether a cached snapshot has all the files it needs. An interrupted download leaves some out."""

    def has(*names: str) -> bool:
        return all((folder / name).exists() for name in names)

    if has("mercury.json"):
        trained = _trained_weights(folder)
        if has(QUANTISATION):
            return has("config.json") and (not weights or has(*trained, QUANTISED_WEIGHTS))
        return not weights or has(*trained)
    has_tokenizer = has("tokenizer_config.json") and (
        has("tokenizer.json") or has("vocab.json", "merges.txt")
    )
    needs_tokenizer = not is_drafter(read_json(folder / "config.json"))
    return (has_tokenizer or not needs_tokenizer) and (
        not weights or all(path.exists() for path in weight_files(folder))
    )
