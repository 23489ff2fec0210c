"""The real `langchain-openai` and `litellm`, against /openai/v1. The manual's test has them on real weights."""

import json
from textwrap import dedent

import pytest

from tests.api.openai_clients import environment
from tests.api.test_openai import TOOL, asking
from tests.client.test_client import strongest

pytestmark = pytest.mark.slow


@pytest.fixture
def outcome(service, key, tmp_path):
    """Runs code that has `URL`, `KEY`, `MESSAGES` and `TOOL`, and gives what it has put in `seen`."""

    def outcome(code):
        given = f"URL, KEY, MESSAGES, TOOL, seen = {(f'{service.url}/openai/v1', key, asking('hi'), TOOL, {})!r}"
        script = f"import json\n{given}\n{dedent(code)}\nprint(json.dumps(seen))"
        return json.loads(environment.run(script, tmp_path).splitlines()[-1])

    return outcome


def test_langchain(outcome):
    seen = outcome("""
        import openai
        from langchain_core.messages import HumanMessage
        from langchain_openai import ChatOpenAI, OpenAIEmbeddings

        chat = ChatOpenAI(model="parrot", base_url=URL, api_key=KEY, stream_usage=True)
        first = chat.invoke(MESSAGES)
        seen["caption"], seen["tokens"] = first.content, first.usage_metadata["total_tokens"]
        seen["streamed"] = "".join(x.content for x in chat.bind_tools([TOOL]).stream(MESSAGES))
        seen["second"] = chat.invoke([*MESSAGES, first, HumanMessage("more", name="ada")]).content

        where = {"model": "palette", "base_url": URL, "api_key": KEY}
        seen["vectors"] = OpenAIEmbeddings(**where, check_embedding_ctx_length=False).embed_documents(["blue", "red"])
        try:
            OpenAIEmbeddings(**where).embed_query("blue")
        except openai.BadRequestError as error:
            seen["refusal"] = str(error)
    """)
    assert (seen["caption"], seen["streamed"], seen["tokens"]) == ("image:red hi", "image:red hi", 4)
    assert seen["second"] == "user image:red hi assistant image:red hi user more"
    assert strongest(seen["vectors"]) == [2, 0] and "check_embedding_ctx_length=False" in seen["refusal"]


def test_litellm(outcome):
    seen = outcome("""
        import litellm

        where = {"api_base": URL, "api_key": KEY}
        first = litellm.completion("openai/parrot", MESSAGES, metadata={"order": "7"}, tools=[TOOL], **where)
        seen["caption"], seen["tokens"] = first.choices[0].message.content, first.usage.total_tokens
        chunks = litellm.completion("openai/parrot", MESSAGES, stream=True, **where)
        seen["streamed"] = "".join(x.choices[0].delta.content or "" for x in chunks)
        later = [*MESSAGES, first.choices[0].message, {"role": "user", "content": "more"}]
        seen["second"] = litellm.completion("openai/parrot", later, **where).choices[0].message.content

        reply = litellm.embedding("openai/palette", ["deep blue", "red"], **where)
        seen["vectors"], seen["embedded"] = [x["embedding"] for x in reply.data], reply.usage.prompt_tokens
    """)
    assert (seen["caption"], seen["streamed"], seen["tokens"]) == ("image:red hi", "image:red hi", 4)
    assert seen["second"] == "user image:red hi assistant image:red hi user more"
    assert (strongest(seen["vectors"]), seen["embedded"]) == ([2, 0], 3)
