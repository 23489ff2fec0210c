"""Keys share a dispatcher's open requests."""

import socket
from collections import Counter
from contextlib import ExitStack

from framequeue.dispatcher.webhooks.sender import AT_ONCE
from framequeue.schema.job import new_id
from framequeue.state import webhooks
from framequeue.state.claims import Outcome
from framequeue.state.jobs import NewJob
from framequeue.state.webhooks import SenderRoom
from tests.support.receivers import Receiver
from tests.support.servers import eventually
from tests.support.state import Records


def end_jobs_of(key, records, urls):
    jobs = [NewJob(new_id(), "echo", "m", "live", 1, 0, b"{}", b"{}", b"[]", "", "", key, webhook=url) for url in urls]
    records.submit(jobs)
    claims = records.claim("m", len(jobs), 2).claims
    records.commit([Outcome(claim, "succeeded", b'{"result":{},"media":[]}') for claim in claims])
    return [{"id": job.id} for job in jobs]


def test_hanging_deliveries_of_one_key_hold_up_no_other(site):
    site.values.update(allow_networks="127.0.0.1/32", webhook_timeout=600)
    records, redis = Records(site.start_valkey().settings), site.redis()
    with Receiver() as receiver, ExitStack() as opened:
        silent = [opened.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(25)]
        end_jobs_of("loud", records, [f"http://127.0.0.1:{port}/{path}" for port in silent for path in range(14)] * 4)
        site.start("dispatcher")
        eventually(lambda: sum(redis.hexists(name, "token") for name in redis.keys("fq:delivery:*")) > AT_ONCE / 2)
        for job in end_jobs_of("quiet", records, [receiver.url] * 10):
            receiver.about(job)
        assert records.run(webhooks.backlog()).tries["unanswered"] == 0


def test_the_key_with_the_fewest_open_goes_first(site):
    records = Records(site.start_valkey().settings)
    for key in ("first", "second", "third"):
        end_jobs_of(key, records, [f"http://{key}-{number}.example/" for number in range(50)])

    def taken(room, **open_by_key):
        exchange = webhooks.exchange(new_id(), new_id(), [], SenderRoom(room, open_by_key, {}, 4), 60, 60)
        return Counter(due.key for due in records.run(exchange))

    assert taken(1, first=20, second=20) == {"third": 1}
    assert taken(16, first=60, second=4, third=60) == {"second": 11}
    assert taken(1, first=20, second=20, third=20) == {}


def test_deliveries_that_were_pending_before_keys_took_turns(site):
    """As 0.4.0 left them: every key's receivers in one index."""
    site.values.update(allow_networks="127.0.0.1/32")
    records, redis = Records(site.start_valkey().settings), site.redis()
    with Receiver() as receiver:
        jobs = [job for key in ("operator", "ann") for job in end_jobs_of(key, records, [receiver.url] * 6)]
        (later,) = end_jobs_of("ann", records, [f"{receiver.url}/resting"])
        name = redis.hget(f"fq:delivery:{redis.hget('fq:job:' + later['id'], 'delivery')}", "receiver")
        redis.set(f"fq:receiver:{name}:rest", rest := 4 * 10**15)
        redis.zunionstore("fq:receivers", indexes := redis.keys("fq:key:*:receivers"))
        redis.zadd("fq:receivers", {name: rest})
        redis.delete("fq:deliveries:keys", *indexes)

        assert records.run(webhooks.backlog()).lag_seconds > 0
        assert records.run(webhooks.page("ann", "pending", "", 1)).deliveries[0].next_try_at.timestamp() == rest / 1e6
        site.start("dispatcher")
        eventually(lambda: records.run(webhooks.backlog()).waiting == 1)
        assert sorted(post.event["data"]["id"] for post in receiver.posts) == sorted(job["id"] for job in jobs)
        records.run(webhooks.replay("ann", redis.hget(f"fq:job:{later['id']}", "delivery")))
        receiver.about(later)
