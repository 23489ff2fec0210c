"""`framequeue.Client`"""

import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import wraps
from typing import Concatenate, ParamSpec, Self, Unpack

from framequeue.client.blocking import Result, finish, iterate
from framequeue.client.connection import Connection, Location
from framequeue.client.inputs import PathName, Source
from framequeue.client.local import locator
from framequeue.client.mapping import files_of, first_is_due, progress_bar
from framequeue.client.operations import JobOptions, Operations, client_settings
from framequeue.client.results import Item

Arguments = ParamSpec("Arguments")


def _blocking(
    operation: Callable[Concatenate[Operations, Arguments], Awaitable[Result]],
) -> Callable[Concatenate["Client", Arguments], Result]:
    @wraps(operation)
    def method(self: "Client", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return finish(operation(self._operations, *args, **kwargs))

    return method


class Client:
    """Talks to the service at `url` or FRAMEQUEUE_URL. With neither, it uses the local one or starts it.

    Threads may share a client. A refusal or a failed job raises `JobError`, and a service out of reach `SetupError`.
    Unless it is `patient`, it raises at once where it would wait for a service that is busy or restarting.
    """

    def __init__(
        self, url: str | None = None, key: str | None = None, *, data: PathName | None = None, patient: bool = True
    ) -> None:
        settings = client_settings(url, key, data)
        self._service = Connection(locator(settings), settings.key, patient=patient)
        self._operations = Operations(self._service)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._service.close()

    @property
    def location(self) -> Location:
        return self._service.location

    request = _blocking(Operations.request)
    models = _blocking(Operations.models)

    submit = _blocking(Operations.submit)
    run = _blocking(Operations.run)
    job = _blocking(Operations.job)
    wait = _blocking(Operations.wait)
    cancel = _blocking(Operations.cancel)
    delete = _blocking(Operations.delete)

    start_batch = _blocking(Operations.start_batch)
    batch = _blocking(Operations.batch)
    batches = _blocking(Operations.batches)
    wait_batch = _blocking(Operations.wait_batch)
    steer = _blocking(Operations.steer)
    search = _blocking(Operations.search)

    webhook_secret = _blocking(Operations.webhook_secret)
    verify_webhook = _blocking(Operations.verify_webhook)

    def stream(self, task: str, *sources: Source, **options: Unpack[JobOptions]) -> Generator[str]:
        """The job's text, piece by piece as it is written. Leaving early cancels the job."""
        return iterate(self._operations.stream(task, *sources, **options))

    def map(
        self,
        task: str,
        sources: PathName | Iterable[Source],
        *,
        concurrency: int = 32,
        progress: bool = True,
        **options: Unpack[JobOptions],
    ) -> Generator[Item]:
        """A job for each source, or each file of a folder, in their order. One that fails does not stop the rest."""
        if isinstance(sources, str | os.PathLike):
            sources = files_of(sources)
        left = threading.Event()
        begun: deque[Future[Item]] = deque()

        def item(source: Source) -> Item:
            return finish(self._operations._item(task, source, options, left.is_set))

        with progress_bar(task, sources, shown=progress) as advance, ThreadPoolExecutor(concurrency) as pool:
            try:
                for source in sources:
                    begun.append(pool.submit(item, source))
                    begun[-1].add_done_callback(lambda _: advance())
                    while first_is_due(begun, concurrency):
                        yield begun.popleft().result()
                while begun:
                    yield begun.popleft().result()
            finally:
                left.set()
                pool.shutdown(cancel_futures=True)
