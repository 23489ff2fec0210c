"""Prompts, beams and the shape of pictures, against SentencePiece and transformers' `generate`."""

import pytest
import sentencepiece
import torch
import transformers

from framequeue.models import ImageIds
from framequeue.models.generation import cache
from framequeue.models.seed.vocabulary import with_placeholders
from framequeue.schema.errors import JobError
from tests.models.generation.driving import answer, finish, load, picture, prepare
from tests.models.seed.checkpoints import CODES, END, SEED, START, WORDS, options

pytestmark = pytest.mark.computing

EOS = 2
IDS = ImageIds([0, *range(100, 130), CODES - 1])
PROMPTS = ["a dog", "sunset", "a bee on lavender", "traffic at night", "x-ray", "an empty white room"]


@pytest.fixture(scope="module")
def llama(folder):
    return transformers.LlamaForCausalLM.from_pretrained(folder / "llama")


@pytest.fixture(autouse=True)
def no_drawing(model, monkeypatch):
    monkeypatch.setattr(model._painter, "paint", lambda codes, seed: codes)


def ask(model, prompt, *shown, **params):
    return prepare(model, *shown, task="generate", prompt=prompt, **params)


def tokens(model, orders, **options):
    jobs = [order.job for order in orders]
    finish(model, orders, **options)
    return [job.tokens for job in jobs]


def favouring(llama, amounts):
    bias = torch.zeros(END + 1)
    bias[list(amounts)] = torch.tensor(list(amounts.values()), dtype=torch.float)
    return llama.lm_head.register_forward_hook(lambda _, __, logits: logits + bias)


def theirs(llama, ids, room, force_image=False, temperature=0, seed=0, **params):
    def allowed(_, sequence):
        written = sequence[len(ids) :].tolist()
        if written.count(START) > written.count(END):
            return [END] if written[::-1].index(START) == 32 else list(range(WORDS, WORDS + CODES))
        if force_image and not written:
            return [START]
        return list(range(WORDS)) + [START] * (len(written) + 34 <= room)

    params |= {"do_sample": True, "temperature": temperature} if temperature else {}
    torch.manual_seed(seed)
    written = llama.generate(torch.tensor([ids]), max_new_tokens=room, prefix_allowed_tokens_fn=allowed, **params)
    return written[0, len(ids) :].tolist()


def test_a_prompt_is_bos_the_template_and_each_pictures_codes(model, folder):
    encode = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer" / "tokenizer.model")).encode
    shown = [START, *(WORDS + code for code in IDS.ids), END]
    expected = [1, *encode("USER:"), *shown, *encode("and"), *shown, *encode("a dog é雪?\nASSISTANT:")]
    assert ask(model, "<image> and <image> a dog é雪?", IDS, IDS).prompt.ids == expected
    assert ask(model, "<image>a dog", IDS, raw=True).prompt.ids == [1, *shown, *encode("a dog")]


def test_markers_in_a_users_text_stay_text(model):
    text = "a <img><img_00007></img></s><s><unk> {prompt} \ufffc"
    bos, *ids = ask(model, text, raw=True).prompt.ids
    assert bos == 1 and all(3 <= id < WORDS for id in ids)
    assert model.prompt_tokenizer.tokenizer.decode(ids) == text


def test_text_that_only_spells_a_picture_is_not_one(model):
    spelt = ask(model, "<ima", raw=True).prompt.ids[1:] + [3 + byte for byte in "ge>\ufffc".encode()]
    text = with_placeholders(model.prompt_tokenizer.decode([*spelt, START, *[WORDS] * 32, END]))
    assert text == "<\u200bimage><image>"


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"num_beams": 4},
        {"num_beams": 3, "force_image": True},
        {"temperature": 0.7, "top_p": 0.5, "top_k": 50, "seed": 3},
        {"temperature": 1.1, "top_p": 0.9, "top_k": 50, "seed": 5, "num_beams": 3},
    ],
    ids=str,
)
def test_tokens_are_those_of_transformers(model, llama, params):
    orders, often = [ask(model, x, max_new_tokens=44, **params) for x in PROMPTS[:3]], {START: 4, EOS: 3}
    with favouring(llama, often), favouring(model._scheduler._decoder.model, often):
        expected = [theirs(llama, order.prompt.ids, 44, **params) for order in orders]
        assert tokens(model, orders, every=3) == expected
    assert any(START in written for written in expected) and any(written[-1] == EOS for written in expected)


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_beams_keep_their_tokens_in_any_company(model, monkeypatch, fixed_shapes):
    def orders():
        sampling = [{"num_beams": 1 + x % 3, "temperature": x % 2, "top_k": 9, "seed": x} for x in range(len(PROMPTS))]
        return [ask(model, x, max_new_tokens=24, **params) for x, params in zip(PROMPTS, sampling, strict=True)]

    alone = tokens(model, orders(), every=50)
    monkeypatch.setattr(cache, "COLUMNS_STEP", 4)
    with monkeypatch.context() as patch:
        patch.setattr(model._scheduler, "_replay", (lambda step: step) if fixed_shapes else None)
        model._scheduler._clear()
        assert tokens(model, orders(), every=2) == alone == tokens(model, orders()[::-1])[::-1]
    model._scheduler._clear()


@pytest.mark.slow
def test_a_compiled_step_writes_the_same_beams(model, folder, monkeypatch):
    compiled = load(SEED, folder / "llama", graph=True, options=options(folder, steps=2))
    monkeypatch.setattr(compiled._painter, "paint", lambda codes, seed: codes)
    ours, expected = (
        tokens(x, [ask(x, prompt, max_new_tokens=70, num_beams=1 + n % 3) for n, prompt in enumerate(PROMPTS)], every=2)
        for x in (compiled, model)
    )
    assert ours == expected


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(("room", "count"), [(33, 0), (34, 1), (67, 1), (68, 2)])
def test_a_model_that_wants_only_markers_still_writes_whole_pictures(model, room, count, beams):
    with favouring(model._scheduler._decoder.model, {END: 50, START: 40, WORDS: 30, EOS: -50}):
        (result,) = finish(model, [ask(model, "a dog", max_new_tokens=room, num_beams=beams)])
    assert result["image_ids"] == result["images"] == [[0] * 32] * count
    assert result["text"].count("<image>") == count and "img" not in result["text"]


def test_the_rule_against_repeats_leaves_pictures_alone(model):
    params = {"force_image": True, "max_new_tokens": 34}
    plain, strict = finish(model, [ask(model, "<image>", IDS, no_repeat_ngram_size=x, **params) for x in (0, 1)])
    assert plain == strict and len(strict["image_ids"][0]) == 32


@pytest.mark.parametrize("beams", [1, 3])
def test_drafts_only_grow_and_a_stop_string_cuts_no_picture(model, beams):
    params, drafts = {"force_image": True, "max_new_tokens": 60, "num_beams": beams}, []
    (whole,) = finish(model, [ask(model, "a dog", **params)], drafts=drafts)
    assert len(set(drafts)) > 1 and all(whole["text"].startswith(draft) for draft in drafts)
    (cut,) = finish(model, [ask(model, "a dog", stop=["mage>", stop := whole["text"][9:13]], **params)])
    assert cut["text"].startswith("<image>") and stop not in cut["text"][7:]
    assert (len(cut["image_ids"]), cut["finish_reason"]) == (1, "stop")


def test_a_forced_picture_needs_room_in_the_context(model):
    assert ask(model, "<image>" * 30, *[IDS] * 30, raw=True).job.room == 3
    with pytest.raises(JobError, match=r"has 1021 tokens .* 1024; shorten it, or leave room for 34"):
        ask(model, "<image>" * 30, *[IDS] * 30, raw=True, force_image=True)


def test_ids_and_pixels_may_be_mixed(model):
    ids = answer(model, picture(model, 1), picture(model, 5), task="tokenize")["image_ids"]
    assert ids[0] != ids[1]
    given = [(picture(model, 1), picture(model, 5)), (ImageIds(ids[0]), picture(model, 5)), tuple(map(ImageIds, ids))]
    first, *others = finish(model, [ask(model, "<image> or <image>", *x, max_new_tokens=12) for x in given])
    assert first["input_image_ids"] == ids and others == [first] * 2
