"""Writes the output folder of an optimize job atomically, under a lock."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mercury_engines.errors import MercuryError
from mercury_engines.files import replacing_folder, require_writable

_ADVICE = "choose another output folder"


@contextmanager
def atomic_output(output: Path) -> Iterator[Path]:
    """Yields a hidden folder, which is renamed to `output` if the block finishes without an error."""
    output = output.resolve()
    lock = output.with_name(f".{output.name}.lock")
    require_writable(output.parent, _ADVICE)
    try:
        with FileLock(lock, timeout=0):
            if output.exists() and (not output.is_dir() or any(output.iterdir())):
                raise MercuryError(f"{output} is not empty; choose a new output folder")
            with replacing_folder(output, _ADVICE) as scratch:
                yield scratch
        lock.unlink(missing_ok=True)  # From now on the output itself keeps other runs out.
    except Timeout:
        raise MercuryError(f"another run is writing to {output}") from None
    except OSError as error:
        raise MercuryError(f"cannot write to {output}: {error.strerror}") from error
