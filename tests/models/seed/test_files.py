"""Pictures in a result, from any model, in an S3 store."""

import base64
import io
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.support.inputs import BLUE, GREEN, RED, picture, video
from tests.support.servers import Site, eventually

pytestmark = pytest.mark.computing


@pytest.fixture(scope="module")
def service(servers, tmp_path_factory):
    folder, store = tmp_path_factory.mktemp("swatches"), servers["minio"]
    shutil.copy(Path(__file__).with_name("swatches.py"), folder)
    (catalog := folder / "catalog.toml").write_text('[models.swatches]\nclass = "swatches:Swatches"')
    s3 = {"s3_endpoint_url": store.url, "s3_access_key": store.access_key, "s3_secret_key": store.secret_key}
    with Site(folder, catalog=catalog, storage_url="s3://pictures/swatches/", allow=folder, **s3) as site:
        yield SimpleNamespace(api=site.listen("serve"), site=site, store=store)


def colour(png):
    return list(Image.open(io.BytesIO(png)).getpixel((0, 0)))


def test_each_segment_has_its_own_picture_and_text_stays_text(service):
    note = 'data:image/png;base64,AAAA "data:image\\/png;base64,AAAA"'
    params = {"segment_seconds": 1, "frames": 1, "note": note}
    job = service.api.run(video([RED, GREEN, BLUE]), task="swatch", params=params)
    segments = job["result"]["segments"]
    assert [colour(service.api.get(x["first"]["swatch"]).content) for x in segments] == [RED, GREEN, BLUE]
    assert {x["note"] for x in segments} == {note}
    assert len(service.store.keys(f"swatches/results/{job['id']}")) == 5
    service.api.delete(f"/v1/jobs/{job['id']}").raise_for_status()
    assert not service.store.keys(f"swatches/results/{job['id']}")


def test_the_pictures_of_an_attempt_that_lost_are_never_served_and_are_removed(service, gate):
    api = service.api
    job = api.submit(picture(RED), task="swatch", params={"gate": str(gate.path)})
    eventually(Path(f"{gate.path}.entered").exists)
    api.post(f"/v1/jobs/{job['id']}/cancel").raise_for_status()
    stray = {"Bucket": "pictures", "Key": f"swatches/results/{job['id']}.0123.0.png"}
    service.store.client.put_object(**stray, Body=picture(BLUE))
    gate.open()
    api.run(picture(RED), task="swatch")  # Results are stored in order.
    assert api.get(f"/v1/jobs/{job['id']}/files/0.png").status_code == 404
    eventually(lambda: service.store.keys(f"swatches/results/{job['id']}") == {stray["Key"]})


def test_a_batchs_row_holds_the_picture_itself(service):
    (photos := service.site.folder / "photos").mkdir()
    (photos / "a.png").write_bytes(picture(GREEN))
    out = service.site.folder / "out"
    asked = {"source": photos.as_uri(), "out": out.as_uri(), "task": "swatch", "format": "jsonl"}
    batch = service.api.post("/v1/batches", json=asked).raise_for_status().json()
    eventually(lambda: service.api.get(f"/v1/batches/{batch['id']}").json()["finished_at"])
    (part,) = out.glob("results/*.jsonl")
    kind, _, content = json.loads(part.read_bytes())["first"]["swatch"].partition(",")
    assert (kind, colour(base64.b64decode(content))) == ("data:image/png;base64", GREEN)
