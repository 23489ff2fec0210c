"""schemathesis, against the spec that a running API gives: no request gets a 5xx."""

import base64
import random
import re
from collections import defaultdict
from collections.abc import Mapping

import pytest
import schemathesis
from hypothesis import Phase, given
from hypothesis import strategies as st

from framequeue.api.protocols.compat.captions import PictureMessage, VideoMessage
from framequeue.api.protocols.openai.requests import ChatRequest, EmbeddingRequest
from tests.limits.capped import Capped
from tests.support.batches import Batches
from tests.support.effort import EFFORT, examples
from tests.support.inputs import picture
from tests.support.receivers import Receiver
from tests.support.servers import Api, eventually

pytestmark = pytest.mark.generated

KEY = {"Authorization": "Bearer only-for-this-test"}
REMOTE = re.compile(r"(?i)https?:|s3:")
SELDOM_VALID = ("params", "hardware", "finish_by", "column")
# Other servers' protocols: the spec describes their bodies only in words.
BODIES = {
    "/compat/{model}/": PictureMessage,
    "/compat/{model}/generate": VideoMessage,
    "/openai/v1/embeddings": EmbeddingRequest,
    "/openai/v1/chat/completions": ChatRequest,
}


class World:
    """Swaps generated values for ones that exist, or few requests would get past the first check."""

    def __init__(self, api, s3, receiver):
        self.api, self._own_address = api, receiver.url
        self.statuses = defaultdict(set)
        s3.client.create_bucket(Bucket="generated")
        s3.client.put_object(Bucket="generated", Key="in/a.png", Body=picture())
        job = api.run(picture(), task="embed", webhook=receiver.url)
        batch = Batches(api).run("s3://generated/in/", "s3://generated/out/", task="embed")
        (delivery,) = eventually(lambda: api.get("/v1/webhooks/deliveries").json()["deliveries"])
        self._ids = {"jobs": job["id"], "batches": batch["id"], "webhooks": delivery["id"]}
        self._models = {model["name"] for model in api.get("/v1/models").json()["models"]}
        encoded = base64.b64encode(picture()).decode()
        addresses = [f"data:;base64,{encoded}", "s3://generated/in/a.png", "s3://generated/absent"]
        self._real = {
            "task": ["embed", "classify", "caption", "score"],
            "model": ["ranker", "talker"],
            "source": ["s3://generated/in/", "s3://generated/absent/"],
            "out": ["s3://generated/out/", "s3://generated/other/"],
            "webhook": [receiver.url],
            "image": [encoded],
            "images": [encoded],
        } | dict.fromkeys(("url", "frames", "input"), addresses)

    def prepare(self, case):
        chance = random.Random(repr((case.body, case.query, case.path_parameters)))
        for part in ("body", "query", "path_parameters", "headers"):
            setattr(case, part, self._swap(getattr(case, part), "", chance))
        if "id" in (case.path_parameters or {}) and chance.random() < 0.7:
            kind = case.path.split("/")[2]
            fresh = kind == "jobs" and case.method == "DELETE"
            case.path_parameters["id"] = self.api.run("a", task="embed")["id"] if fresh else self._ids.get(kind, "a")

    def _swap(self, value, name, chance):
        if isinstance(value, Mapping) and name in ("inputs", "query") and chance.random() < 0.9:
            value = {chance.choice(["url", "text"]): "a"}
        if isinstance(value, Mapping):
            kept = [key for key in value if key not in SELDOM_VALID or chance.random() < 0.3]
            return {key: self._swap(value[key], key, chance) for key in kept}
        if isinstance(value, list | tuple):
            return [self._swap(x, name, chance) for x in value]
        if not isinstance(value, str):
            return value
        if name in self._real and (chance.random() < 0.8 or value in self._models):  # Only ours have workers.
            return chance.choice(self._real[name])
        # The service must never be sent to an address that the generator has made up.
        return self._own_address if REMOTE.search(value) else value.replace("wait", "wait=0;")


@pytest.fixture(scope="module")
def world(tmp_path_factory, servers):
    s3 = servers["minio"]
    with Receiver() as receiver, Capped(tmp_path_factory.mktemp("spec")) as site:
        site.values.update(input_s3_endpoint_url=s3.url, input_s3_region="us-east-1", allow_networks="127.0.0.1/32")
        site.values.update(input_s3_access_key=s3.access_key, input_s3_secret_key=s3.secret_key, retry_seconds=0.01)
        site.values["key"] = KEY["Authorization"].split()[1]
        site.start_valkey()
        for role in (["dispatcher"], ["worker", "--model", "ranker"], ["worker", "--model", "talker"]):
            site.start(*role)
        yield World(Api(site.listen("api").base_url, headers=KEY), s3, receiver)


def _try(world, operation):
    modes = [operation.as_strategy(mode) for mode in schemathesis.GenerationMode]

    @examples(40 if operation.body else 8, phases=[Phase.generate])
    @given(st.one_of(modes))
    def no_5xx(case):
        world.prepare(case)
        reply = case.call(str(world.api.base_url), headers=KEY, timeout=120, allow_redirects=False)
        world.statuses[operation.label].add(reply.status_code)
        assert reply.status_code < 500, f"{reply.text[:300]}"

    no_5xx()


@pytest.mark.timeout(300 * EFFORT)
def test_no_request_gets_a_5xx(world, subtests):
    document = world.api.get("/openapi.json").json()
    for path, body in BODIES.items():
        schema = body.model_json_schema(ref_template="#/components/schemas/Other{model}")
        document["components"]["schemas"] |= {f"Other{name}": x for name, x in schema.pop("$defs", {}).items()}
        document["paths"][path]["post"]["requestBody"] = {"content": {"application/json": {"schema": schema}}}
    spec = schemathesis.openapi.from_dict(document)
    operations = [found.ok() for found in spec.get_all_operations()]
    for operation in operations:
        with subtests.test(operation.label):
            _try(world, operation)
    print(*(f"{label}: {sorted(statuses)}" for label, statuses in world.statuses.items()), sep="\n")
    assert sum(min(statuses) < 300 for statuses in world.statuses.values()) > len(operations) / 2
