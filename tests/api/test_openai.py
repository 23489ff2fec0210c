"""OpenAI's own package, as it is, against /openai/v1."""

import base64

import openai
import pytest

from tests.support.inputs import BLUE, GREEN, RED, picture, video
from tests.support.servers import eventually
from tests.support.usage import jobs_of

TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.fixture
def sdk(service, key):
    with openai.OpenAI(base_url=f"{service.url}/openai/v1", api_key=key, max_retries=0) as sdk:
        yield sdk


def data(content):
    return "data:;base64," + base64.b64encode(content).decode()


def image(colour):
    return {"type": "image_url", "image_url": {"url": data(picture(colour))}}


def asking(text, *parts):
    return [{"role": "user", "content": [{"type": "text", "text": text}, *(parts or [image(RED)])]}]


def chat(sdk, messages, **options):
    return sdk.chat.completions.create(model="parrot", messages=messages, **options)


def test_models(sdk):
    assert {"palette", "parrot", "siglip2-base"} <= {model.id for model in sdk.models.list()}
    assert sdk.models.retrieve("parrot").id == "parrot"


def test_embeddings_are_the_jobs_own_in_either_encoding(sdk, client):
    texts = ["red", "blue green"] * 150  # More than one job takes.
    expected = client.run("embed", text=texts[:2]).result["embeddings"] * 150
    for options in ({}, {"encoding_format": "float", "dimensions": 3}):  # By itself, the package asks for base64.
        reply = sdk.embeddings.create(model="palette", input=texts, **options)
        assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (450, 450)
        assert [x.index for x in reply.data] == list(range(300))
        assert [x.embedding for x in reply.data] == [pytest.approx(vector) for vector in expected]
    (packed,) = sdk.embeddings.create(model="palette", input="red", encoding_format="base64").data
    assert len(base64.b64decode(packed.embedding)) == 12
    pictures = sdk.embeddings.create(model="palette", input=[data(picture(GREEN))], extra_body={"modality": "image"})
    assert pictures.data[0].embedding == pytest.approx([0, 1, 0], abs=1e-3)
    assert len(jobs_of(client)) == 1


def test_with_no_modality_a_picture_is_never_embedded_as_text(sdk):
    def strongest(inputs, **extra):
        reply = sdk.embeddings.create(model="palette", input=inputs, extra_body=extra)
        return [x.embedding.index(max(x.embedding)) for x in reply.data]

    typed = data(picture(BLUE)).replace("data:", " DATA:image/png")
    mixed = [data(picture(GREEN)), "data: red, mostly", typed, data(video([GREEN])), "https://example.com/blue"]
    assert strongest(mixed) == [1, 0, 2, 1, 2]
    assert strongest(["s3://photos/green.jpg", "data:image/blue,"], modality="text") == [1, 2]
    for address in ("https://example.com/a.JPG?w=1", "s3://photos/a b.mp4", "upload://0123"):
        with pytest.raises(openai.BadRequestError, match="input 1 is the address") as refused:
            strongest(["red", address])
        assert refused.value.param == "modality"


def test_a_question_about_a_picture_or_a_video(sdk):
    reply = chat(sdk, asking("what is it?"), n=1, frequency_penalty=0, stop=None, user="me")
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("image:red what is it?", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (4, 4, 8)
    clip = {"type": "video_url", "video_url": {"url": data(video([BLUE, GREEN]))}}
    (choice,) = chat(sdk, asking("and this?", clip), max_completion_tokens=2, extra_body={"start": 1}).choices
    assert (choice.message.content, choice.finish_reason) == ("video:green and", "length")


def test_a_conversation_keeps_its_turns_and_its_order(sdk):
    first = chat(sdk, [{"role": "user", "content": "hello"}]).choices[0].message
    last = asking("A", image(BLUE), {"type": "text", "text": "B"}, image(GREEN))
    reply = chat(sdk, [{"role": "developer", "content": "brief"}, *asking("look"), first, *last])
    expected = "system brief user image:red look assistant user hello user A image:blue B image:green"
    assert reply.choices[0].message.content == expected


def test_streaming(sdk, client):
    words = " ".join(map(str, range(20)))
    *chunks, end, usage = chat(sdk, asking(words), stream=True, stream_options={"include_usage": True})
    assert "".join(x.choices[0].delta.content for x in chunks) == f"image:red {words}"
    assert (chunks[0].choices[0].delta.role, end.choices[0].finish_reason) == ("assistant", "stop")
    assert (usage.choices, usage.usage.completion_tokens) == ([], 21)
    with sdk.chat.completions.stream(model="parrot", messages=asking("again")) as stream:
        assert stream.get_final_completion().choices[0].message.content == "image:red again"
    assert jobs_of(client) == []


def test_a_failure_within_a_stream_is_raised(sdk):
    with pytest.raises(openai.APIError, match="told to fail"):
        list(chat(sdk, asking("word " * 25 + "fail"), stream=True))


def test_hanging_up_cancels(sdk, client):
    with chat(sdk, asking("word " * 25 + "hold"), stream=True) as stream:
        assert next(stream).choices[0].delta.content
        assert [x["status"] for x in jobs_of(client)] == ["running"]
    eventually(lambda: not jobs_of(client))
    for options in ({}, {"stream": True}):  # While nothing has been sent yet.
        with pytest.raises(openai.APITimeoutError):
            chat(sdk, asking("mute"), timeout=1, **options)
    eventually(lambda: not jobs_of(client))


def test_fields_that_ask_nothing_of_the_answer_pass(sdk):
    (message,) = asking("hi")
    message["name"] = "ada"
    message["content"][0]["prompt_cache_breakpoint"] = {"mode": "explicit"}
    message["content"][1]["image_url"]["detail"] = "original"
    bookkeeping = {"metadata": {"order": "7"}, "safety_identifier": "u1", "service_tier": "flex"}
    bookkeeping |= {"prompt_cache_key": "k", "prompt_cache_retention": "24h", "prompt_cache_options": {"ttl": "30m"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [TOOL]}}
    for options in (bookkeeping, {"tools": [TOOL], "tool_choice": allowed}, {"functions": [TOOL["function"]]}):
        assert chat(sdk, [message], **options).choices[0].message.content == "image:red hi"
    as_open_webui = chat(sdk, asking("hi"), tools=[TOOL], stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in as_open_webui) == "image:red hi"


def test_a_route_that_we_lack_points_to_our_own(sdk, service):
    cases = {
        "use /openai/v1/chat/completions": lambda: sdk.responses.create(model="parrot", input="hi"),
        "use /v1/batches": lambda: sdk.batches.retrieve("7"),
        "use /v1/uploads": lambda: sdk.files.create(file=picture(), purpose="vision"),
        "goes to /v1/jobs": lambda: sdk.audio.speech.create(model="parrot", voice="ash", input="hi"),
        "ends in /openai/v1": lambda: chat(sdk.with_options(base_url=f"{service.url}/v1"), asking("hi")),
    }
    for advice, call in cases.items():
        with pytest.raises(openai.NotFoundError, match=advice):
            call()
    assert service.get("/v1/absent").json()["detail"] == "Not Found"


@pytest.mark.parametrize(
    "options",
    [
        {"n": 2},
        {"frequency_penalty": 0.5},
        {"logprobs": True},
        {"response_format": {"type": "json_object"}},
        {"tool_choice": "required"},
        {"tool_choice": TOOL},
        {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [TOOL]}}},
        {"function_call": {"name": "f"}},
        {"reasoning_effort": "high"},
        {"store": True},
        {"max_tokens": 0},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_cannot_be_honoured_is_refused_by_name(sdk, options):
    with pytest.raises(openai.BadRequestError) as refused:
        chat(sdk, asking("hi"), **options)
    assert (refused.value.type, [refused.value.param]) == ("invalid_request_error", list(options))


def test_errors_have_openais_envelope(sdk):
    broken = {"type": "image_url", "image_url": {"url": data(b"no picture")}}
    embed = sdk.embeddings.create
    cases = [
        (openai.AuthenticationError, "invalid_api_key", lambda: sdk.with_options(api_key="wrong").models.list()),
        (openai.NotFoundError, "model_not_found", lambda: embed(model="gpt", input="x")),
        (openai.NotFoundError, "not_found", lambda: sdk.moderations.create(input="x")),
        (openai.BadRequestError, "unknown_task", lambda: embed(model="parrot", input="x")),
        (openai.BadRequestError, "invalid_request", lambda: embed(model="palette", input=[[1, 2]])),
        (openai.BadRequestError, "invalid_request", lambda: embed(model="palette", input="x", dimensions=2)),
        (openai.BadRequestError, "invalid_params", lambda: chat(sdk, [{"role": "assistant", "content": "x"}])),
        (openai.BadRequestError, "unsupported_media", lambda: chat(sdk, asking("x", broken), stream=True)),
    ]
    for kind, code, call in cases:
        with pytest.raises(kind) as refused:
            call()
        assert refused.value.code == code and refused.value.body["message"]
