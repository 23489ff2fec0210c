"""When a batch pauses itself."""

from framequeue.dispatcher.batches.circuit_breaker import CircuitBreaker
from framequeue.schema.batch import Tally
from framequeue.schema.errors import JobError


def test_a_batch_that_is_resumed_before_its_run_could_stop_does_not_pause_again():
    breaker, tally, pauses = CircuitBreaker(None), Tally(), []
    for number in range(1, 200):
        tally.counts.failed = tally.failures["empty_file"] = number
        if breaker.note(JobError("empty_file", "it has no bytes"), tally):
            pauses.append(number)
    assert pauses == [50]
