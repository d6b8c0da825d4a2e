"""Helpers for the serving process: its port, its stop signals and its memory use at start-up."""

import asyncio
import ctypes
import gc
import signal
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from mercury_engines import MercuryError


def bind(host: str, port: int) -> socket.socket:
    """Returns a bound socket that does not listen yet, so clients are refused until the server is ready."""
    with _explaining_errors(host, port):
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = found[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    return listener


def listen(listener: socket.socket) -> None:
    """Starts listening. This fails if another server took the port while this one was loading."""
    with _explaining_errors(*listener.getsockname()[:2]):
        listener.listen()


@contextmanager
def _explaining_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MercuryError(
            f"cannot listen on {host} port {port}: {error.strerror}; choose another --port or --host"
        ) from error


def free_port() -> int:
    with bind("127.0.0.1", 0) as probe:
        return int(probe.getsockname()[1])


def base_url(host: str, port: int, scheme: str = "http") -> str:
    """Returns the URL at which a client on this machine reaches a server that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup asks that it stay ignored.
    STOP_SIGNALS.append(signal.SIGHUP)


async def drain_on_signal(
    drain: Callable[[float], Awaitable[None]], seconds: float, on_ready: Callable[[], None]
) -> None:
    """Waits for a stop signal, and returns once the requests in flight have ended.

    SIGTERM gives them `seconds` to finish. Ctrl-C, or a second signal, cuts them at once.
    """
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    on_ready()
    if await signals.get() == signal.SIGTERM:
        drained = asyncio.ensure_future(drain(seconds))
        second_signal = asyncio.ensure_future(signals.get())
        await asyncio.wait([drained, second_signal], return_when=asyncio.FIRST_COMPLETED)
        if drained.done():
            return
    await drain(0)


_M_ARENA_MAX = -8
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


@contextmanager
def lean_start() -> Iterator[None]:
    """Saves time and memory while the server starts.

    Imports make many objects and little garbage, so collections are made rare. glibc keeps freed memory in an
    arena for each thread, so it is held to one arena and trimmed afterwards.
    """
    _glibc("mallopt", _M_ARENA_MAX, 1)
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
    gc.freeze()
    _glibc("malloc_trim", 0)


def _glibc(function: str, *arguments: int) -> None:
    with suppress(AttributeError):  # Other C libraries lack these functions.
        getattr(ctypes.CDLL(None), function)(*arguments)
