"""Each family at `precision = "exact"`, in torch and as a traced graph, against transformers' own `generate`."""

import pytest
import torch

from framequeue.catalog import load_catalog
from framequeue.models.generation import cache, graph_model
from tests.models.generation import checkpoints, reference
from tests.models.generation.driving import answer, clip, finish, load, picture, prepare

pytestmark = pytest.mark.computing

QUESTIONS = ["What is it?", "Say what two children fly on a windy beach while their parents watch.", "a photo of"]


def _family(make, graph):
    slow = [pytest.mark.slow] * (isinstance(make, str) or (graph and make is not checkpoints.qformer_video))
    return pytest.param((make, graph), marks=slow, id=getattr(make, "__name__", make) + "-graph" * graph)


FAMILIES = [_family(make, graph=False) for make in ("smolvlm2-256m", *checkpoints.CLASSES)]
FAMILIES += [_family(make, graph=True) for make in checkpoints.CLASSES if make is not checkpoints.qwen3_5]


@pytest.fixture(scope="module", params=FAMILIES)
def pair(request, checkpoint):
    make, graph = request.param
    if isinstance(make, str):
        entry = load_catalog(None)[make]
        ours = load(entry.class_path, entry.source, revision=entry.revision)
        return ours, reference.ImageText(entry.source, revision=entry.revision)
    class_path, folder = checkpoints.CLASSES[make], checkpoint(make)
    return load(class_path, folder, graph=graph), getattr(reference, class_path.partition(":")[2])(folder)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that a graph reads prompts in several passes, and its cache often moves."""
    monkeypatch.setattr(graph_model, "TOKENS_A_PASS", 12)
    monkeypatch.setattr(cache, "TIGHT_COLUMNS_STEP", 4)


def test_greedy_text_alone_and_in_a_mixed_batch(pair):
    ours, theirs = pair
    cases = [
        (picture(ours, 1), QUESTIONS[0], {"max_new_tokens": 20}),
        (clip(ours, 2), QUESTIONS[1], {"max_new_tokens": 7}),
        (picture(ours, 5), QUESTIONS[1], {"max_new_tokens": 12, "no_repeat_ngram_size": 2}),
        (picture(ours, 7), QUESTIONS[0], {"max_new_tokens": 1}),
    ]
    expected = [theirs.generate(shown, prompt, **options) for shown, prompt, options in cases]
    assert len({said.text for said in expected}) > 1
    jobs = [prepare(ours, shown, prompt=prompt, **options) for shown, prompt, options in cases]
    jobs.append(prepare(ours, cases[0][0], temperature=1.5, seed=3, max_new_tokens=9))
    for results in (finish(ours, jobs, every=100), finish(ours, jobs), finish(ours, jobs, every=3)):
        assert [x["text"] for x in results[:-1]] == [said.text for said in expected]
        assert [x["usage"]["completion_tokens"] for x in results[:-1]] == [len(said.tokens) for said in expected]


def test_scores_are_the_log_probabilities_of_generate(pair):
    ours, theirs = pair
    shown, prompt = picture(ours, 3), "Name it:"
    # A random model's tokens seldom spell a text that is cut into the same tokens again, so these are forced.
    choices = [" a photo of a dog", " sunset", " a"]
    result = answer(ours, shown, task="score", prompt=prompt, continuations=choices)
    for choice, score in zip(choices, result["scores"], strict=True):
        tokens = theirs.tokenizer(choice, add_special_tokens=False).input_ids
        script = iter(tokens)
        said = theirs.generate(
            shown, prompt, max_new_tokens=len(tokens), prefix_allowed_tokens_fn=lambda *_, x=script: [next(x)]
        )
        assert said.tokens == tokens
        assert score["logprobs"] == pytest.approx(said.logprobs, abs=2e-3)
        assert (score["continuation"], "".join(score["tokens"])) == (choice, choice)
        assert score["logprob"] == pytest.approx(sum(said.logprobs), abs=5e-3)


def test_a_seed_samples_as_generate_does_in_any_company(pair):
    ours, theirs = pair
    shown, options = picture(ours, 2), {"temperature": 1.3, "top_k": 40, "top_p": 0.9, "max_new_tokens": 8}
    torch.manual_seed(7)
    expected = theirs.generate(shown, QUESTIONS[2], do_sample=True, **options)
    jobs = [prepare(ours, shown, prompt=QUESTIONS[2], seed=seed, **options) for seed in (8, 7)]
    other, same = finish(ours, jobs)
    assert same["text"] == expected.text != other["text"]
