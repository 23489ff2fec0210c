"""How much a worker may claim."""

import threading
from contextlib import ExitStack

import pytest

from framequeue.models import Params
from framequeue.schema.job import new_id
from framequeue.state.claims import Claim
from framequeue.threads import in_background
from framequeue.workers.attempt import Attempt, Conclusion
from framequeue.workers.room import Room
from tests.support.servers import eventually

WINDOW = 16


@pytest.fixture
def room():
    return Room(WINDOW)


def admit(room, lane="live", line="", key="shop", cost=1):
    attempt = Attempt(Claim(new_id(), "token", cost, "t", "", lane, 0, line, key), None, Params(), began=0)
    room.admit([attempt])
    return attempt


def test_only_an_attempts_first_conclusion_counts(room):
    attempt = admit(room, cost=3)
    first, second = Conclusion(attempt, "failed"), Conclusion(attempt, "released")
    assert (room.free, room.end([first, second]), room.end([second]), room.free) == (WINDOW - 3, [first], [], WINDOW)


def test_live_jobs_have_spare_room_beside_bulk_work_unless_a_job_must_run_alone(room):
    bulk = [admit(room, "bulk", cost=WINDOW // 2) for _ in range(2)]
    assert (room.free, room.spare) == (0, WINDOW // 2)
    room.end(Conclusion(attempt, "released") for attempt in bulk)
    admit(room, "bulk", cost=WINDOW)
    assert (room.free, room.spare) == (0, 0)


def test_a_job_that_ends_while_it_is_set_aside_frees_its_room_once(room):
    with room.waiting(attempt := admit(room, cost=4)):
        room.set_aside()
        room.end([Conclusion(attempt, "released")])
    assert (room.free, room.wait_until_idle(0)) == (WINDOW, True)


def test_a_job_that_must_run_alone_comes_back_only_after_the_others(room):
    alone, fetched = admit(room, cost=WINDOW), threading.Event()

    def fetch():
        with room.waiting(alone):
            fetched.wait()

    reading = in_background(fetch)
    eventually(lambda: room.set_aside() and room.free == WINDOW)
    other = admit(room)
    fetched.set()
    eventually(lambda: room.free == -1)
    assert not reading.done()
    room.end([Conclusion(other, "released")])
    assert (reading.result(60), room.free) == (None, 0)


def test_long_videos_that_come_back_from_their_downloads_leave_room_for_live_jobs(room):
    with ExitStack() as downloads:
        for _ in range(4):
            downloads.enter_context(room.waiting(admit(room, "bulk", cost=WINDOW // 2)))
            room.set_aside()
        assert room.free == WINDOW
    assert (room.free, room.free + room.spare) == (-WINDOW, WINDOW // 2)


def test_a_key_with_many_lines_that_hang_is_skipped_whole(room):
    with ExitStack() as downloads:
        for number in range(4 * WINDOW):
            assert room.set_aside().keys == set()
            downloads.enter_context(room.waiting(admit(room, line=f"batch_{number}")))
        assert (room.set_aside(), room.free) == ((set(), {"shop"}), WINDOW)
        assert not room.wait_until_idle(0)
