"""One key's jobs, whether their records are in Redis or in the archive."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import orjson

from framequeue.jobs.errors import JobError
from framequeue.store.archive import Archive
from framequeue.store.blobs import Blobs
from framequeue.store.records import Record, Records, as_record, check_format, key_of
from framequeue.store.results import delete_result


def owns_file(record: Record, file: str) -> bool:
    """Whether it came in the job's request, or is part of its result."""
    is_result = "pointer" in record and file.startswith(record["pointer"].decode().removesuffix("json"))
    return is_result or file in orjson.loads(record["blobs"])


class Jobs:
    def __init__(self, records: Records, blobs: Blobs) -> None:
        self._records = records
        self._blobs = blobs
        self.archive = Archive(records, blobs)

    def stored(self, key: str, id: str) -> Record | None:
        """Even one that is deleted, and stays only until its webhook is sent."""
        record = self._records.get(id)
        if record is None:
            found = self.archive.find(key, id)
            record = found[1] if found else self._records.get(id)  # Its pack may have just been restored.
        if record is None or key_of(record) != key or "batch" in record:
            return None
        check_format(f"the job {id}", record["v"])
        return record

    def get(self, key: str, id: str) -> Record | None:
        record = self.stored(key, id)
        return None if record is None or "deleted" in record else record

    def page(
        self, key: str, after: str, limit: int, status: str, model: str, task: str
    ) -> tuple[dict[str, Record], str]:
        """Newest first, and where to go on from. "" matches anything. A page may be short and not the last."""
        filters = {"status": status.encode(), "model": model.encode(), "task": task.encode()}

        def wanted(record: Record) -> bool:
            return all(value in (b"", record[name]) for name, value in filters.items())

        recent, recent_end = self._records.page(after, limit, status, model, task, key)
        older, older_end = self.archive.page(key, after, recent_end, limit, wanted)
        records, end = older | recent, max(recent_end, older_end)
        ids = sorted((id for id in records if id >= end), reverse=True)
        return {id: records[id] for id in ids[:limit]}, ids[limit - 1] if ids[limit:] else end

    def cancel(self, key: str, id: str) -> Record | None:
        record = self.get(key, id)
        return record and (record if "finished" in record else self._records.cancel(id) or record)

    def delete(self, key: str, id: str) -> bool:
        if self.get(key, id) is None:
            return False
        while (fields := self._records.run("hide", id)) is None:
            if found := self.archive.find(key, id):
                self.archive.restore(found[0])
            elif self._records.get(id) is None:
                return True  # Retention has been quicker, perhaps after a first call whose reply was lost.
        if record := as_record(fields):
            with suppress(JobError):  # It is gone for its owner, and retention does the rest.
                self.drop({id: record})
        return True

    def drop(self, hidden: dict[str, Record]) -> None:
        with ThreadPoolExecutor(16) as pool:
            list((pool.map if len(hidden) > 1 else map)(self._delete_files, hidden.values()))
        self._records.run("drop_hidden", *hidden)

    def _delete_files(self, record: Record) -> None:
        for file in orjson.loads(record["blobs"]):
            self._blobs.delete(file)
        if "pointer" in record:
            delete_result(self._blobs, record["pointer"].decode())
