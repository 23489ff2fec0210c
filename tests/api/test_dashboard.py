"""The dashboard in a browser. Any script error, refused resource or request to another host fails a test."""

import io
import re
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect

from framequeue import Client, JobError
from tests.support.browser import open_browser
from tests.support.inputs import BLUE, GREEN, RED, picture, video
from tests.support.receivers import Receiver
from tests.support.servers import eventually
from tests.support.usage import KEY

PATIENCE_MS = 60_000
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
# The hash of `body {}`, which Playwright adds before a screenshot in Firefox, and which the page rightly refuses.
PLAYWRIGHTS_STYLE = "sha256-YjaKGiklmzC6wjXA513HAMmzus8VE61XCOT+SmwNZWA="

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture
def page(browser, service):
    with browser.new_context(base_url=service.url, color_scheme="dark") as context:
        context.set_default_timeout(PATIENCE_MS)
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: PLAYWRIGHTS_STYLE in error.message or faults.append(error))
        page.on("console", lambda x: x.type == "error" and "status of 4" not in x.text and faults.append(x.text))
        page.on("request", lambda x: x.url.removeprefix("blob:").startswith(service.url) or faults.append(x.url))
        yield page
        assert not faults
        assert page.locator("main img[src='x'], main b:text-is('bold')").count() == 0


def sign_in(page, key, path="/"):
    page.goto(path)
    expect(page.get_by_label("Key", exact=True)).to_be_focused()
    page.keyboard.type(key)
    page.keyboard.press("Enter")


def tab_to(page, locator):
    expect(locator).to_be_attached()
    for _ in range(40):
        if locator.evaluate("element => element === document.activeElement"):
            return
        # Firefox does not go round from the page's end to its start.
        is_ahead = "x => document.activeElement.compareDocumentPosition(x) & Node.DOCUMENT_POSITION_FOLLOWING"
        page.keyboard.press("Tab" if locator.evaluate(is_ahead) else "Shift+Tab")
    pytest.fail(f"the keyboard does not reach {locator}")


def press(page, locator):
    tab_to(page, locator)
    page.keyboard.press("Enter")


def colour_of(file):
    image = Image.open(io.BytesIO(file)).convert("RGB")
    return [255 * round(x / 255) for x in image.getpixel((image.width // 2, image.height // 2))]


def shown_colour(image):
    eventually(lambda: image.evaluate("image => image.naturalWidth"))
    return colour_of(image.screenshot())


def test_keys_plots_and_themes(page, client, key):
    sign_in(page, "wrong")
    expect(page.get_by_role("dialog")).to_contain_text("does not know that key")
    page.keyboard.type(f" {key}\n")
    expect(page.get_by_role("row", name=re.compile("parrot.*cpu.*ready"))).to_be_visible()
    expect(page.get_by_role("img", name="Workers by model, now 2 ready")).to_be_visible()
    held = [client.submit("caption", picture(), params={"prompt": "hold"}) for _ in range(12)]
    expect(page.get_by_role("img", name=re.compile(r"Queue by model, now (?!0 )"))).to_be_visible()
    for job in held:
        client.cancel(job)
    for _ in range(5):
        client.run("embed", text="red")
    expect(page.get_by_role("img", name=re.compile(r"Throughput by model, now (?!0 )"))).to_be_visible()

    assert colour_of(page.locator("aside").screenshot()) == [0] * 3
    page.get_by_label("Theme").select_option("light")
    page.reload()
    expect(page.get_by_role("heading", name="Models")).to_be_visible()
    assert colour_of(page.locator("aside").screenshot()) == [255] * 3
    press(page, page.get_by_role("button", name="Forget the key"))
    expect(page.get_by_role("dialog")).to_be_visible()


def test_jobs(page, client, key, service):
    Client(service.url, KEY).run("embed", text="another key's")
    client.wait(client.submit("embed", b"no picture"))
    client.run("embed", text=MARKUP)
    client.run("classify", picture(GREEN), params={"labels": [f"green {MARKUP}", "red"]}, metadata={"x": MARKUP})
    sign_in(page, key)
    press(page, page.get_by_role("link", name="Jobs"))
    rows = page.locator("tbody tr")
    expect(rows).to_contain_text([f"green {MARKUP} 100.0%", MARKUP, "not an image"])
    assert rows.count() == 3 and shown_colour(rows.first.locator("img")) == GREEN

    # A refresh must leave the keyboard where it was.
    tab_to(page, link := rows.get_by_role("link", name="classify"))
    held = client.submit("caption", picture(), params={"prompt": "hold"})
    expect(rows).to_have_count(4)
    expect(link).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator(".legend")).to_contain_text(re.compile("queue .*decode .*model "))
    expect(page.locator(".bars")).to_contain_text(MARKUP)

    page.go_back()
    page.get_by_label("status").first.select_option("running")
    expect(rows).to_have_count(1)
    press(page, rows.get_by_role("link"))
    press(page, page.get_by_role("button", name="Cancel"))
    expect(page.get_by_role("status")).to_have_text("canceled")
    assert client.job(held).status == "canceled"


def test_trying_a_model(page, key):
    sign_in(page, key, "/#/try")
    page.get_by_label("Labels").fill(f"red, blue {MARKUP}")
    drop = """bytes => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], "<b>bold</b>.mov"));
        document.querySelector(".drop").dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
    }"""
    page.evaluate(drop, list(video([BLUE])))
    press(page, page.get_by_role("button", name="Run"))
    expect(page.locator(".bars > span").first).to_have_text(f"blue {MARKUP}")
    assert shown_colour(page.locator("figure img")) == BLUE

    page.get_by_label("Task").select_option("caption")
    page.get_by_label("Question").fill("word " * 25 + f"{MARKUP} hold")
    page.set_input_files("input[type=file]", {"name": "a.png", "mimeType": "image/png", "buffer": picture(RED)})
    page.get_by_role("button", name="Run").click()
    expect(page.locator(".answer.growing")).to_contain_text("image:red word")
    page.get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="Clear files").click()
    page.get_by_role("button", name="Run").click()
    expect(page.locator("main").get_by_role("alert")).to_contain_text("at least one file")


def test_steering_a_batch(page, client, key, folder, request):
    (source := folder / "<b>bold<").mkdir()
    for number in range(99):
        (source / f"{number}.png").write_bytes(picture() if number else b"bad")
    batch = client.start_batch(source, task="caption", out=folder / "out", params={"prompt": "word " * 20})
    request.addfinalizer(lambda: client.steer(batch, "cancel"))
    sign_in(page, key, "/#/batches")
    card = page.get_by_role("article")
    expect(card).to_contain_text(re.compile("<b>bold<.*of 99 inputs.*Expected finish"))
    press(page, card.get_by_role("button", name="Pause"))
    expect(card.locator(".badge")).to_have_text("paused")
    assert client.batch(batch).status == "paused"
    expect(card.locator("[aria-busy]")).to_have_count(0)
    expect(card.get_by_role("button", name="Resume")).to_be_focused()
    page.keyboard.press("Enter")
    expect(card.locator(".badge")).to_have_text("running")
    page.once("dialog", lambda dialog: dialog.accept())
    expect(card.locator("[aria-busy]")).to_have_count(0)
    card.get_by_role("button", name="Cancel").click()
    card.get_by_role("button", name="Retry").click()
    expect(card.locator(".badge")).to_have_text("running")


def test_replaying_a_delivery(page, client, key):
    with Receiver(lambda post: (200, {}, MARKUP.encode())) as receiver:
        job = client.run("embed", text="red", webhook=receiver.url)
        sign_in(page, key, "/#/webhooks")
        press(page, page.get_by_text("1, the last answered 200"))
        expect(page.get_by_text(MARKUP)).to_be_visible()
        press(page, page.get_by_role("button", name="Replay"))
        expect(page.get_by_text("2, the last answered 200")).to_be_visible()
    assert [post.event["data"]["id"] for post in receiver.taken] == [job.id] * 2


def test_the_owner_searches_their_own_folder_and_sees_the_frame(page, service, tmp_path):
    (source := tmp_path / "in").mkdir()
    (source / "<b>bold.png").write_bytes(picture(GREEN))
    (source / "clip.mov").write_bytes(video([RED, RED, RED, BLUE]))
    owner = Client(key=KEY, data=service.site.settings.data)
    owner.wait_batch(owner.start_batch(source, task="embed", out=tmp_path / "out", params={"segment_seconds": 1}))

    sign_in(page, KEY, "/#/search")
    page.get_by_label("Look for").fill("blue")
    page.keyboard.press("Enter")
    expect(page.locator("main").get_by_role("alert")).to_contain_text("framequeue dashboard")

    page.goto(service.site.command("dashboard").stdout.strip())
    press(page, page.get_by_role("link", name="Search"))
    assert "owner" not in page.url
    page.get_by_label("Look for").fill("blue")
    page.keyboard.press("Enter")
    best = page.locator(".match").first
    expect(best).to_contain_text(re.compile(r"clip\.mov.*0:03\.0.0:04\.0"))
    assert shown_colour(best.locator("img")) == BLUE
    page.set_input_files("input[type=file]", source / "<b>bold.png")
    expect(best).to_contain_text("<b>bold.png")
    assert shown_colour(best.locator("img")) == GREEN


def test_the_api_reference_opens_with_a_key(page, key, service):
    sign_in(page, key, "/docs")
    press(page, page.locator("summary", has_text="Submit Job"))
    expect(page.get_by_text("The longest wait in the queue").first).to_be_visible()
    routes = sum(map(len, service.get("/openapi.json").json()["paths"].values()))
    assert page.locator(".route .badge").count() == routes


def test_a_thumbnail_needs_the_right_to_its_picture(client, service, folder):
    (own := folder / "own.png").write_bytes(picture(BLUE, (900, 300)))
    shutil.copy(own, other := folder.with_suffix(".png"))
    made = client.request("POST", "/v1/thumbnails", json={"url": own.as_uri(), "size": 90}).content
    assert (Image.open(io.BytesIO(made)).size, colour_of(made)) == ((90, 30), BLUE)
    job = service.submit(picture(), task="embed")
    for url in (other.as_uri(), f"owned:{other.as_uri()}", f"stored://inputs/{job['id']}.0"):
        with pytest.raises(JobError) as refused:
            client.request("POST", "/v1/thumbnails", json={"url": url})
        assert refused.value.code in ("input_refused", "invalid_input")
    for part in ("thumbnail", "request"):
        assert service.get(f"/v1/jobs/{job['id']}/{part}").is_success
        with pytest.raises(JobError, match="no job"):
            client.request("GET", f"/v1/jobs/{job['id']}/{part}")
