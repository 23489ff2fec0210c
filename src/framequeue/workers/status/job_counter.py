"""Counts and logs the jobs that a worker has ended."""

import logging

import orjson

from framequeue.logs import jobs_log
from framequeue.state.claims import Outcome

STAGES = ("fetch", "decode", "model")
FINAL = ("succeeded", "stored", "failed")


class JobCounter:
    """Only the committer's thread calls `count`. Others may read the totals."""

    def __init__(self, worker: str, model: str) -> None:
        self._fields = {"model": model, "worker": worker}
        self.commits = self.jobs = 0
        self.stages: dict[str, float] = {}

    def count(self, outcomes: list[Outcome]) -> None:
        ended = [outcome for outcome in outcomes if outcome.ending in FINAL]
        spent = {stage: sum(x.timings.get(stage, 0) for x in ended) for stage in STAGES}
        spent["queue"] = sum(x.claim.waited for x in ended)
        self.stages = {stage: self.stages.get(stage, 0) + seconds for stage, seconds in spent.items()}
        self.jobs += len(ended)
        self.commits += 1
        if jobs_log.isEnabledFor(logging.INFO):
            for outcome in outcomes:
                self._log(outcome)

    def _log(self, outcome: Outcome) -> None:
        claim, ending = outcome.claim, "succeeded" if outcome.ending == "stored" else outcome.ending
        if ending == "succeeded" and claim.in_batch:
            return  # Its row says so, and there may be millions.
        fields = self._fields | {"ending": ending, "timings": outcome.timings}
        if claim.in_batch:
            fields["batch"] = claim.lane
        if ending in ("succeeded", "released"):
            jobs_log.info("job %s: %s", claim.id, ending, extra={"fields": fields})
        else:
            fault = orjson.loads(outcome.body)
            fields["code"] = fault["code"]
            jobs_log.warning("job %s: %s: %s", claim.id, ending, fault["message"], extra={"fields": fields})
