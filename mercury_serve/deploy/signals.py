"""What a stop signal does to a running service."""

import asyncio
import signal
from collections.abc import Awaitable, Callable

STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup asks that it stay ignored.
    STOP_SIGNALS.append(signal.SIGHUP)


async def drain_on_signal(
    drain: Callable[[float], Awaitable[None]], seconds: float, on_ready: Callable[[], None]
) -> None:
    """Return once a signal has come and requests have ended.

    SIGTERM gives them `seconds` to finish. Ctrl-C, or a second signal, cuts them at once.
    """
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    on_ready()
    if await signals.get() == signal.SIGTERM:
        drained = asyncio.ensure_future(drain(seconds))
        impatient = asyncio.ensure_future(signals.get())
        await asyncio.wait([drained, impatient], return_when=asyncio.FIRST_COMPLETED)
        if drained.done():
            return
    await drain(0)
