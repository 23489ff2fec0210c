"""Finds a batch's inputs, a page at a time, while the batch is already running."""

import queue
import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import translate
from itertools import islice

from framequeue.dispatcher.batches.context import Context
from framequeue.inputs.address_lists import read_addresses
from framequeue.inputs.locations import open_location
from framequeue.inputs.sources import Sources, as_owner
from framequeue.outputs.manifest import OWN_FILE
from framequeue.schema.addresses import scheme, without_secrets
from framequeue.schema.errors import JobError
from framequeue.schema.file_names import address_kind, why_passed_over
from framequeue.schema.keys import OPERATOR
from framequeue.state.batches import Plan
from framequeue.storage.driver import Found
from framequeue.tasks.batches import without_name
from framequeue.threads import in_background

PAGE, PAGE_SECONDS, PAGES_AHEAD = 1000, 0.25, 4
LOOKUPS = 16

Page = list[Found] | None  # None ends the listing.


def _matcher(patterns: list[str]) -> re.Pattern[str]:
    """A pattern may match any run of whole names in a path, so `raw` means each folder of that name."""
    globs = ("*/" + pattern.removeprefix("./").replace("**/", "*").strip("/") + "/*" for pattern in patterns)
    return re.compile("|".join(map(translate, globs)) or "(?!)", re.IGNORECASE)


class Finder:
    def __init__(self, sources: Sources, plan: Plan) -> None:
        self._sources = sources
        self._owner = plan.owner
        self._request = request = plan.request
        self._included, self._excluded = _matcher(request.include or ["*"]), _matcher(request.exclude)

    def find(self) -> Iterator[Found]:
        source = self._request.source
        if source.endswith("/") and scheme(source) in ("file", "s3"):
            return self._walk()
        if address_kind(source) in ("image", "video"):
            return iter([self._look_up(Found(source, source))])
        return self._read_list()

    def _walk(self) -> Iterator[Found]:
        for found in open_location(self._sources, self._request.source, owner=self._owner).walk():
            if found.error and not found.name:
                raise found.error
            is_folder = found.hides_inputs
            name = found.name.removesuffix("/") if is_folder else found.name
            reason = "output" if self._is_output(found.uri) else why_passed_over(name)
            reason = "own_store" if self._sources.grants.is_own(found.uri) else reason
            reason = reason or self._unwanted(name, is_folder=is_folder)
            if not (reason or found.error or self._sources.grants.key.name == OPERATOR):
                try:
                    self._sources.check(found.uri)  # A link may lead out of what the key is granted.
                except JobError as error:
                    found = found._replace(error=error)
            yield found._replace(passed_over=reason) if reason else found

    def _is_output(self, uri: str) -> bool:
        out = self._request.out
        return uri.startswith(out) and bool(OWN_FILE.fullmatch(uri[len(out) :]))

    def _unwanted(self, name: str, *, is_folder: bool = False) -> str | None:
        path = f"/{name}/"
        return "excluded" if self._excluded.match(path) or not (is_folder or self._included.match(path)) else None

    def _read_list(self) -> Iterator[Found]:
        source = self._request.source
        self._sources.check(without_name(source), owner=self._owner)
        with (
            self._sources.open(as_owner(without_name(source), self._owner)) as file,
            ThreadPoolExecutor(LOOKUPS) as pool,
        ):
            entries = read_addresses(file, source, self._request.column)
            while some := list(islice(entries, 4 * LOOKUPS)):
                yield from pool.map(self._look_up, some)

    def _look_up(self, found: Found) -> Found:
        found, uri = self._describe(found), without_secrets(found.uri)
        return found if uri == found.uri else found._replace(uri=uri, secret_url=found.uri)

    def _describe(self, found: Found) -> Found:
        if found.passed_over or found.error:
            return found
        url = as_owner(found.uri, self._owner)
        name = found.name
        if reason := self._unwanted(name.partition("?")[0] if scheme(url).startswith("http") else name):
            return found._replace(passed_over=reason)
        is_remote = False
        try:
            if scheme(found.uri) != "file":
                self._sources.check(found.uri)
                is_remote = True
            version, size = self._sources.describe(url)
            return found._replace(version=version, size=size)
        except JobError as error:
            # A worker tries a server again and again, and its failures can pause the batch.
            return found._replace(error=error, error_is_final=not is_remote)


class Listing:
    """Raises at once if the source cannot be read at all."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._sources = context.sources()
        self._pages: queue.Queue[Page | Exception] = queue.Queue(PAGES_AHEAD)
        self._closed = threading.Event()
        in_background(self._list)  # Its errors come through the queue.
        self._first = [self._take(wait=True)]

    def close(self) -> None:
        self._closed.set()

    def next_page(self) -> Page:
        """Never waits: the page is empty if none is ready, and None at the end."""
        return self._first.pop() if self._first else self._take(wait=False)

    def _take(self, *, wait: bool) -> Page:
        try:
            page = self._pages.get(wait)
        except queue.Empty:
            return []
        if isinstance(page, Exception):
            raise page
        return page

    def _list(self) -> None:
        try:
            page, began = [], time.monotonic()
            for found in Finder(self._sources, self._context.record.plan).find():
                page.append(found)
                if len(page) == PAGE or time.monotonic() - began > PAGE_SECONDS:
                    if not self._put(page, began):
                        return
                    page, began = [], time.monotonic()
            self._put(page, began)
            self._put(None, time.monotonic())
        except Exception as error:
            self._put(error, time.monotonic())

    def _put(self, page: Page | Exception, began: float) -> bool:
        self._context.forecaster.spent("list", time.monotonic() - began)
        while not self._closed.is_set():
            with suppress(queue.Full):
                self._pages.put(page, timeout=PAGE_SECONDS)
                return True
        return False
