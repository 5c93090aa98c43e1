"""The `/v1/audio` routes."""

import pytest

from support.servers import connect, events, in_thread, metrics, post_head
from support.speech import audio_file, chirps
from xllm.server.bodies import MAX_FORM_BYTES

ROUTE = "/v1/audio/transcriptions"
CLIP = audio_file(chirps(0.9))


@pytest.fixture(scope="module")
def client(whisper):
    with in_thread(whisper) as client:
        yield client


def post(client, file=CLIP, route=ROUTE, headers=None, **fields):
    return client.post(route, files={"file": ("a.wav", file)}, data=fields, headers=headers)


def test_each_format_is_the_transcript(client, whisper):
    [plain] = whisper.transcribe(CLIP)
    [timed] = whisper.transcribe(CLIP, timestamps=True)
    assert post(client).json() == {"text": plain.text, "usage": {"type": "duration", "seconds": 1}}
    assert post(client, response_format="text").text == plain.text + "\n"
    assert post(client, response_format="srt").text == timed.srt()
    assert post(client, response_format="vtt").text == timed.vtt()

    verbose = post(client, response_format="verbose_json").json()
    assert verbose["duration"] == 0.9
    assert [each["end"] for each in verbose["segments"]] == [each.end for each in timed.segments]
    assert metrics(client)["xllm_requests_total:ok"] >= 5


def test_a_translation_has_its_own_task(client, whisper):
    [expected] = whisper.transcribe(CLIP, task="translate", timestamps=True)
    reply = post(client, route="/v1/audio/translations", response_format="verbose_json").json()
    assert reply["task"] == "translate"
    assert reply["segments"][0]["avg_logprob"] == expected.segments[0].avg_logprob


def test_a_stream_adds_up_to_the_whole(client):
    file = audio_file(chirps(4))
    *deltas, done = events(post(client, file, stream="true"))
    assert len(deltas) > 1
    assert "".join(event["delta"] for event in deltas) == done["text"]
    assert done == {"type": "transcript.text.done", "text": post(client, file).json()["text"]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"file": b"not audio"}, "file"),
        ({"file": b"not audio", "stream": "true"}, "file"),
        ({"language": "klingon"}, "language"),
        ({"langauge": "en"}, "langauge"),
        ({"temperature": "nan"}, "temperature"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": "true"}, "stream"),
        ({"timestamp_granularities[]": ["word", "segment"]}, "timestamp_granularities"),
        ({"include[]": "logprobs"}, "include"),
    ],
)
def test_a_refusal_names_the_field(client, fields, param):
    reply = post(client, **fields)
    assert reply.status_code == 400
    assert reply.json()["error"]["param"] == param


def test_the_body_must_be_a_form_with_a_file(client):
    form = {"content-type": "multipart/form-data; boundary=x"}
    assert client.post(ROUTE, json={"file": "a"}).status_code == 400
    assert client.post(ROUTE, content=b"no form", headers=form).status_code == 400
    assert client.post(ROUTE, files={"file": (None, "a.wav")}).json()["error"]["param"] == "file"


def test_a_large_form_is_refused_unread(client):
    with connect(client, post_head(ROUTE, MAX_FORM_BYTES + 1)) as connection:
        assert b" 413 " in connection.recv(100)


def test_another_sites_page_cannot_post(client):
    assert post(client, headers={"sec-fetch-site": "cross-site"}).status_code == 403


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/embeddings", {"input": "Hi"}),
        ("/v1/rerank", {"query": "Hi", "documents": ["Hi"]}),
    ],
)
def test_a_speech_model_refuses_text(client, route, body):
    reply = client.post(route, json=body)
    assert reply.status_code == 400
    assert "is a speech model" in reply.text


def test_a_chat_model_refuses_audio(llm):
    with in_thread(llm) as client:
        reply = post(client)
    assert reply.status_code == 400
    assert "does not take audio" in reply.text
