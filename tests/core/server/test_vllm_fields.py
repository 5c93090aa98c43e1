"""vLLM's request fields, further model names, and CORS."""

import json
from itertools import pairwise

import pytest

from support.servers import events, in_thread
from xllm import LLM, SamplingParams, StructuredOutputsParams

BODIES = {
    "/v1/completions": {"prompt": "Hello there"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}]},
}
COMPLETIONS, CHAT = BODIES
SCHEMA = {"enum": ["yes"]}


def post(client, path, **fields):
    return client.post(path, json={**BODIES[path], "max_tokens": 12, "seed": 1, **fields})


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"structured_outputs": {"choice": ["yes"]}}, "yes"),
        ({"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": False}}, '"yes"'),
        ({"structured_outputs": {"regex": "ye[s]"}}, "yes"),
        ({"guided_json": json.dumps(SCHEMA)}, '"yes"'),
        ({"guided_grammar": 'root ::= "yes"'}, "yes"),
    ],
)
def test_structured_outputs(client, fields, text):
    reply = post(client, CHAT, **fields).raise_for_status().json()
    assert reply["choices"][0]["message"]["content"].strip() == text


def test_structured_outputs_in_python():
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["a"]))
    assert params == SamplingParams(choice=["a"])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ({"structured_outputs": {"structural_tag": "x"}}, "structured_outputs.structural_tag"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"bad_words": [" "]}, "bad_words"),
    ],
)
def test_a_refusal_names_the_field_that_was_sent(client, fields, param):
    response = post(client, COMPLETIONS, **fields)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == param


@pytest.mark.parametrize("path", BODIES)
def test_prompt_logprobs_and_token_ids(client, llm, path):
    reply = post(client, path, prompt_logprobs=2, return_token_ids=True).json()
    [choice] = reply["choices"]
    about_prompt = choice if path == COMPLETIONS else reply
    prompt = about_prompt["prompt_token_ids"]
    [expected] = llm.generate(prompt, SamplingParams(max_tokens=12, seed=1, prompt_logprobs=2))

    assert choice["token_ids"] == expected.outputs[0].token_ids
    first, *entries = about_prompt["prompt_logprobs"]
    assert first is None
    for token, entry, own in zip(prompt[1:], entries, expected.prompt_logprobs[1:], strict=True):
        assert entry[str(token)]["logprob"] == pytest.approx(own[token].logprob, abs=1e-4)
        assert {each["rank"] for each in entry.values()} >= {1, 2}

    chunks = events(post(client, path, return_token_ids=True, stream=True))
    streamed = [each for chunk in chunks for each in chunk["choices"][0].get("token_ids", ())]
    assert streamed == choice["token_ids"]
    assert prompt == {**chunks[0], **chunks[0]["choices"][0]}["prompt_token_ids"]


@pytest.mark.parametrize(
    "settings", [{}, {"speculative_algorithm": "lookup", "enable_adaptive_speculation": False}]
)
def test_a_bad_word_is_never_completed(tiny, settings):
    with LLM(tiny, device="reference", max_cache_size=2**22, **settings) as llm:
        q, z, j, k = (llm.tokenizer.encode(letter, "", False)[0] for letter in "QZJK")
        wanted = {"logit_bias": dict.fromkeys([q, z, j, k], 100), "temperature": 9, "seed": 0}
        both = [
            SamplingParams(max_tokens=60, bad_words=words, **wanted) for words in ([], ["QZ", "J"])
        ]
        free, bound = (each.outputs[0].token_ids for each in llm.generate(["QZQZQ"] * 2, both))

    assert (q, z) in pairwise(free)
    assert j in free
    assert (q, z) not in pairwise(bound)
    assert j not in bound
    assert z in bound


def test_a_model_answers_to_each_of_its_names(llm):
    with in_thread(llm, model_id="a", model_alias=["b"]) as client:
        assert [card["id"] for card in client.get("/v1/models").json()["data"]] == ["a", "b"]
        assert post(client, CHAT, model="b", priority=-3).json()["model"] == "b"
        assert post(client, CHAT, model="c").status_code == 404


def test_only_the_allowed_origins_pass_a_preflight(client, llm):
    def allowed(client, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return client.options(CHAT, headers=headers).headers.get("access-control-allow-origin")

    assert allowed(client, "http://app.test") is None
    with in_thread(llm, allowed_origins=["http://app.test"], api_key="key") as other:
        assert allowed(other, "http://app.test") == "http://app.test"
        assert allowed(other, "http://elsewhere.test") is None
        assert post(other, CHAT).status_code == 401
