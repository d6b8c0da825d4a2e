"""An output folder that appears whole or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mercury_engines.errors import MercuryError
from mercury_engines.files import require_writable


@contextmanager
def appearing(output: Path) -> Iterator[Path]:
    """A hidden folder, which takes the output's name if the block finishes."""
    output = output.resolve()
    scratch, lock = (output.with_name(f".{output.name}.{end}") for end in ("partial", "lock"))
    require_writable(output.parent, "choose another output folder")
    try:
        with FileLock(lock, timeout=0):
            if output.exists() and (not output.is_dir() or any(output.iterdir())):
                raise MercuryError(f"{output} is not empty; choose a new output folder")
            shutil.rmtree(scratch, ignore_errors=True)
            try:
                scratch.mkdir()
                yield scratch
                scratch.replace(output)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
        lock.unlink(missing_ok=True)  # From now on the output itself keeps other runs out.
    except Timeout:
        raise MercuryError(f"another run is writing to {output}") from None
    except OSError as error:
        raise MercuryError(f"cannot write to {output}: {error.strerror}") from error
