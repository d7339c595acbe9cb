"""Call an fsspec client with a deadline and with retries, whatever its protocol.

Clients' own timeouts differ, multiply with their own retries, or do not exist. So each call runs outside the
caller's thread, and the caller stops waiting for it.
"""

import asyncio
import collections
import copy
import inspect
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from fsspec.callbacks import Callback

from ddpx.background import in_background
from ddpx.errors import DDPXError, redacted

T = TypeVar("T")
_TIMEOUT, _DEFAULT_SECONDS = "DDPX_STORAGE_TIMEOUT", "30"
# A transfer gets one more timeout for each so many bytes.
_BYTES_A_TIMEOUT = 2**22
# s3fs sends ten parts of 50 MiB before it reports any.
_MOST_BYTES_UNREPORTED = 2**29
_PAUSES, _PATIENCE_SECONDS = (0.2, 0.5, 1, 2, 4, 8), 45
_PERMANENT = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
# By client, until when it counts as silent. Cleaning up after a failure must not wait the whole time again.
_silent_until: dict[Any, float] = {}


class SilenceError(TimeoutError):
    """The store did not answer in time."""


def timeout() -> float:
    """How many seconds a store has to answer."""
    text = os.environ.get(_TIMEOUT) or _DEFAULT_SECONDS
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise DDPXError(f"{_TIMEOUT}={text} is not a positive number of seconds.")
    return seconds


def _silence(what: str) -> SilenceError:
    return SilenceError(f"the store {what} ({_TIMEOUT} is {timeout():g} s)")


def several(actions: Sequence[Callable[[], T]], at_a_time: int) -> Iterator[T]:
    """Run the actions, so many at a time, and yield their results in order."""
    if min(len(actions), at_a_time) == 1:
        yield from (action() for action in actions)
        return
    running: collections.deque[Future[T]] = collections.deque()
    for action in actions:
        running.append(in_background(action))
        if len(running) == at_a_time:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


def connected(connect: Callable[[], T]) -> T:
    """Some clients, such as SFTP's, connect as they are made."""
    started = in_background(connect)
    if not wait([started], 2 * timeout()).done:
        raise _silence("did not answer")
    return started.result()


class Progress(Callback):
    """Counts how long a call has stood still, and ends a transfer that was given up."""

    def __init__(self) -> None:
        super().__init__()
        self.idle_seconds, self.is_reported, self.is_abandoned = 0.0, False, False

    def call(self, *args: Any, **kwargs: Any) -> None:
        if self.is_abandoned:
            raise _silence("answered too late")
        self.idle_seconds, self.is_reported = 0.0, True


def _start(client: Any, method: str, *args: Any, **kwargs: Any) -> Future[Any]:
    """Start a request. The client's cached listings are dropped, since other processes write here too."""

    async def request() -> Any:
        client.invalidate_cache()
        return await getattr(client, f"_{method}")(*args, **kwargs)

    def blocking_request() -> Any:
        # fsspec keeps such a client for each thread, and a copy is that one. A stuck one is not used again.
        own = copy.copy(client) if client.cachable else client
        own.invalidate_cache()
        return getattr(own, method)(*args, **kwargs)

    if inspect.iscoroutinefunction(inspect.unwrap(getattr(client, method))):
        # Cancelling this future ends the request, so that a write that was given up cannot land later.
        return asyncio.run_coroutine_threadsafe(request(), client.loop)
    return in_background(blocking_request)


def _awaited(
    request: Future[T], probe: Callable[[], Future[Any]], size: float, progress: Progress, seconds: float
) -> T:
    """A large transfer may report nothing for long, so meanwhile the store must answer small requests.

    Time is counted in ticks, so that a pause of this process is not held against the store.
    """
    probing, tick, next_look = None, seconds / 8, seconds
    try:
        while not wait([request], tick).done:
            progress.idle_seconds += tick
            unreported = min(size, _MOST_BYTES_UNREPORTED) if progress.is_reported else size
            if progress.idle_seconds >= seconds + timeout() * unreported / _BYTES_A_TIMEOUT:
                raise _silence("did not answer")
            if progress.idle_seconds < seconds:
                next_look = seconds
            elif progress.idle_seconds >= next_look:
                if probing and not probing.done() and next_look > seconds:
                    raise _silence("did not answer")
                if probing:
                    probing.cancel()
                probing, next_look = probe(), next_look + seconds
        return request.result()
    finally:
        progress.is_abandoned = True
        for each in filter(None, (request, probing)):
            each.cancel()


def _status(error: BaseException) -> int:
    """The error's HTTP status, or 0. gcsfs reports a 403 only in its message."""
    if type(error) is OSError and str(error).startswith("Forbidden"):
        return 403
    of_response = getattr(getattr(error, "response", None), "status_code", 0)
    found = getattr(error, "status", 0) or getattr(error, "code", 0) or of_response
    return found if type(found) is int else 0


def _plain(error: Exception) -> tuple[OSError, bool]:
    """Return an OSError that shows no secret, and whether the failure is permanent."""
    status, message = _status(error), redacted(str(error) or type(error).__name__)
    kinds = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}
    kind = next((each for each in _PERMANENT if isinstance(error, each)), kinds.get(status))
    is_permanent = (
        kind is not None
        or (400 <= status < 500 and status not in (408, 429))
        or isinstance(error, ValueError | TypeError | NotImplementedError)
        or "credentials" in type(error).__name__.lower()
    )
    plain = (kind or OSError)(message)
    plain.__cause__ = error if message == str(error) else None
    return plain, is_permanent


def call(
    client: Any,
    method: str,
    *args: Any,
    size: float = 0,
    probe: str = "",
    reports: bool = False,
    **kwargs: Any,
) -> Any:
    """Whatever the client raises comes out as an OSError.

    `size` is how many bytes move, and `probe` the key to ask about while they do. With `reports`, the method
    takes a `callback`.
    """
    store, silent_seconds, first_failure = client._fs_token, 0.0, None
    is_suspect = time.monotonic() < _silent_until.get(store, 0)
    seconds = timeout() / (6 if is_suspect else 1)
    for attempt in itertools.count():
        progress = Progress()
        try:
            request = _start(client, method, *args, **kwargs, **({"callback": progress} if reports else {}))
            result = _awaited(
                request, lambda: _start(client, "info", probe or args[0]), size, progress, seconds
            )
        except SilenceError:
            silent_seconds += progress.idle_seconds
            if not is_suspect and silent_seconds < 1.9 * seconds:
                continue
            if not is_suspect:
                _silent_until[store] = time.monotonic() + 2 * seconds
            raise
        except Exception as error:
            first_failure = first_failure or time.monotonic()
            plain, is_permanent = _plain(error)
            if (
                is_permanent
                or attempt >= len(_PAUSES)
                or time.monotonic() - first_failure > _PATIENCE_SECONDS
            ):
                raise plain from plain.__cause__
            time.sleep(_PAUSES[attempt])
        else:
            _silent_until.pop(store, None)
            return result
    raise AssertionError
