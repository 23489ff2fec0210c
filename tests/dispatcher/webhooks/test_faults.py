"""Deliveries while receivers, the dispatcher and Redis fail."""

import itertools
import os
import signal
from collections import defaultdict

import pytest
from standardwebhooks import Webhook

from framequeue.state import webhooks
from tests.support.receivers import HANG, Receiver, end_jobs
from tests.support.servers import eventually, free_port
from tests.support.state import Records


@pytest.mark.slow
def test_2000_jobs_are_each_delivered_under_one_id(site):
    site.values.update(allow_networks="127.0.0.1/32", webhook_timeout=1, lease_seconds=1)
    records = Records(site.start_valkey().settings)
    secret, late_port = records.run(webhooks.signing_secrets("operator"))[0], free_port()
    failing, hanging = itertools.cycle([500, 204, 503, 204]), itertools.cycle([HANG] + [204] * 150)
    with Receiver(lambda post: next(failing)) as fails, Receiver(lambda post: next(hanging)) as hangs:
        urls = [fails.url, hangs.url, f"http://127.0.0.1:{late_port}", f"{fails.url}/other"]
        ids = set()
        for _ in range(4):
            ids |= end_jobs(records, urls * 125)
            dispatcher, before = site.start("dispatcher"), len(hangs.posts)
            eventually(lambda before=before: len(hangs.posts) > before + 30)
            os.kill(site.valkey.process.pid, signal.SIGKILL)
            eventually(lambda: site.valkey.process.exit_code is not None)
            site.valkey.keep_running()
            eventually(lambda before=before: len(hangs.posts) > before + 60)
            os.kill(dispatcher.pid, signal.SIGKILL)
        site.start("dispatcher")
        with Receiver(port=late_port) as late:
            eventually(lambda: not records.run(webhooks.backlog()).waiting, 200)

    webhook_ids = defaultdict(set)
    for post in fails.posts + hangs.posts + late.posts:
        webhook_ids[Webhook(secret).verify(post.body, post.headers)["data"]["id"]].add(post.id)
    assert {post.event["data"]["id"] for post in fails.taken + hangs.taken + late.taken} == ids
    assert len(ids) == len(set.union(*webhook_ids.values())) == sum(map(len, webhook_ids.values())) == 2000


def test_it_gives_up_when_its_time_is_over(site):
    site.values.update(allow_networks="127.0.0.1/32", webhook_retry_seconds=0.5)
    records = Records(site.start_valkey().settings)
    with Receiver(lambda post: 500) as receiver:
        end_jobs(records, [receiver.url] + [f"http://127.0.0.1:{free_port()}"] * 500)
        site.start("dispatcher")
        eventually(lambda: not records.run(webhooks.backlog()).waiting)
    assert len(records.run(webhooks.page("operator", "failed", "", 1000)).deliveries) == 501
    assert receiver.posts  # However late a dispatcher comes, a receiver gets a try.
