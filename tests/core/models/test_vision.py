import base64
import gc
import io
import json
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from attrs import evolve
from PIL import ExifTags, Image, ImageOps

from support.checkpoints import chosen, make_tokenizer
from support.servers import in_thread, until
from support.vision import (
    VISION_FAMILIES,
    ask,
    features,
    image_part,
    judged,
    picture,
    vision_of,
    write_vision_checkpoint,
)
from xllm import LLM, RequestError, SamplingParams
from xllm.errors import CheckpointError
from xllm.frontend import images as image_files
from xllm.frontend.images import ImageFile, ImageSource
from xllm.frontend.text.chat_renderer import ChatRenderer
from xllm.frontend.text.conversation import ChatOptions
from xllm.frontend.text.tokenizer import Tokenizer
from xllm.frontend.text.tool_formats import HERMES
from xllm.models import encoder_pieces
from xllm.models.families.idefics import Idefics3Vision
from xllm.models.tower import Tower

PARAMS = SamplingParams(seed=0, max_tokens=8, logprobs=0, ignore_eos=True)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def answers(llm, chats):
    return [output.outputs for output in llm.chat(chats, PARAMS)]


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return {
        family: write_vision_checkpoint(tmp_path_factory.mktemp(family), family)
        for family in VISION_FAMILIES
    }


@pytest.fixture
def load(checkpoints):
    return partial(LLM, checkpoints["idefics3"], device="cpu", max_cache_size=2**23)


@pytest.fixture
def tower_runs(monkeypatch):
    """The thread of each run of the vision tower."""
    runs = []
    encode = Tower.encode

    def counted(*arguments):
        runs.append(threading.get_ident())
        return encode(*arguments)

    monkeypatch.setattr(Tower, "encode", counted)
    return runs


@pytest.fixture
def slow_tower(monkeypatch):
    """The tower runs one idle piece after another, until it may finish."""
    events = SimpleNamespace(
        started=threading.Event(), stopped=threading.Event(), may_finish=threading.Event()
    )
    encode = Tower.encode

    def slow(*arguments):
        events.started.set()
        try:
            while not events.may_finish.wait(0.001):
                yield torch.zeros(1)
        finally:
            events.stopped.set()
        return (yield from encode(*arguments))

    monkeypatch.setattr(Tower, "encode", slow)
    return events


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_two_images_in_chunks_match_transformers(checkpoints, family, device):
    llm = LLM(checkpoints[family], device=device, max_tokens_per_chunk_for_prefill=7)
    images = [picture(1), picture(2, (50, 130))]
    image_token = llm.tokenizer.token_id(VISION_FAMILIES[family])
    params = SamplingParams(
        seed=0, max_tokens=8, logprobs=0, prompt_logprobs=0, logit_bias={image_token: -100}
    )

    [output] = llm.chat(ask(*images), params)

    tokens = output.prompt_token_ids + output.outputs[0].token_ids
    got = chosen(tokens[1:], output.prompt_logprobs[1:] + output.outputs[0].logprobs)
    assert llm.kind == "vlm"
    assert got == pytest.approx(judged(checkpoints[family], family, tokens, images), abs=1e-3)

    count_tokens = llm.input_processor._images.count_tokens
    counted = sum(count_tokens(ImageFile("image", image)) for image in images)
    assert counted == output.prompt_token_ids.count(image_token)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_same_request_same_answer(checkpoints, family):
    chats = [
        ask(picture(1)),
        ask(picture(1), text="Another"),
        ask(picture(2), picture(1)),
        [{"role": "user", "content": "Hi"}],
    ]
    load = partial(LLM, checkpoints[family], device="cpu")
    alone = load(enable_graph=False, enable_prefix_cache=False, max_seqs_per_batch=1)
    crowd = load(max_tokens_per_batch=17, enable_schedule_overlap=True)

    assert answers(crowd, chats) == answers(alone, chats)
    assert crowd.stats().device.graph_replays > 0
    assert crowd.stats().device.eager_steps.total() == 0


@pytest.mark.parametrize("family", [name for name in VISION_FAMILIES if "moe" not in name])
def test_features_keep_their_bits_in_small_pieces_and_with_padding(
    checkpoints, family, monkeypatch
):
    llm = LLM(checkpoints[family], device="cpu", max_cache_size=2**23)
    image = picture(2, (50, 130))
    whole = features(llm, image)

    monkeypatch.setattr(encoder_pieces, "HOST_PIECE_FLOPS", 0)
    monkeypatch.setattr(encoder_pieces, "LEAST_BLOCK_ROWS", 10)
    np.testing.assert_array_equal(features(llm, image), whole)

    backend = llm.internals.backend
    backend.capabilities = evolve(backend.capabilities, static_shapes=True)
    np.testing.assert_array_equal(features(llm, image), whole)


def test_the_same_image_is_encoded_once_and_another_shares_no_page_from_there_on(load, tower_runs):
    llm = load()
    first, again, other = (
        llm.chat(ask(data_url(encoded(picture(seed)))), PARAMS)[0] for seed in (1, 1, 2)
    )

    start = first.prompt_token_ids.index(llm.tokenizer.token_id("<image>"))
    assert len(tower_runs) == 2
    assert other.prompt_token_ids == first.prompt_token_ids
    assert 0 < other.num_cached_tokens <= start < again.num_cached_tokens
    assert again.outputs == first.outputs != other.outputs


def test_images_beyond_the_memory_budget_wait_and_are_encoded_once(load, tower_runs, monkeypatch):
    chats = [ask(picture(seed), picture(seed + 9)) for seed in range(4)]
    expected = answers(load(), chats)
    tower_runs.clear()

    llm = load(max_image_memory=1)
    encoder = llm.internals._image_queue.encoder
    held = []
    encode = Tower.encode

    def watched(*arguments):
        held.append(len(encoder._leases))
        return encode(*arguments)

    monkeypatch.setattr(Tower, "encode", watched)
    assert answers(llm, chats) == expected
    assert len(tower_runs) == 8
    assert max(held) == 1
    until(lambda: encoder.has_room)


def test_a_request_that_waits_for_image_memory_can_be_aborted_or_fail_alone(load, monkeypatch):
    llm = load(max_image_memory=1)
    endless = SamplingParams(n=128, ignore_eos=True)
    running = llm.stream_chat(ask(picture(1)), endless)
    next(running)

    [aborted, failing] = [
        llm.input_processor.chat(ask(picture(seed)), PARAMS, ChatOptions()) for seed in (2, 3)
    ]
    monkeypatch.setattr(Tower, "encode", lambda *_: 1 / 0)
    events = []
    llm.engine.submit([aborted.request, failing.request], events.append)
    llm.engine.abort([aborted.request.id])
    running.close()

    [event] = until(lambda: events)
    assert event.request_id == failing.request.id
    assert "ZeroDivisionError" in event.error
    assert llm.generate("a", PARAMS)[0].finished
    assert llm.stats().waiting == 0


def test_an_abort_stops_the_vision_tower(load, slow_tower):
    llm = load()
    aborted = llm.input_processor.chat(ask(picture(1)), PARAMS, ChatOptions())
    llm.engine.submit([aborted.request], lambda _: None)
    assert slow_tower.started.wait(30)
    llm.engine.abort([aborted.request.id])

    assert slow_tower.stopped.wait(30)
    slow_tower.may_finish.set()
    assert llm.chat(ask(picture(1)), PARAMS)[0].finished


def test_images_that_arrive_together_are_decoded_once(load, monkeypatch):
    decoded = []
    prepare = Idefics3Vision.prepare

    def counted(*arguments):
        decoded.append(arguments)
        return prepare(*arguments)

    llm = load()
    monkeypatch.setattr(Idefics3Vision, "prepare", counted)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(partial(answers, llm), [ask(picture(seed)) for seed in range(4)]))
    assert len(decoded) == 4


def test_each_cache_salt_has_its_own_features(load, tower_runs):
    llm = load()
    for salt in ("a", "b", "a"):
        llm.chat(ask(picture(1)), evolve(PARAMS, cache_salt=salt))
    assert len(tower_runs) == 2


def test_the_tower_runs_on_the_stepping_thread(load, tower_runs):
    llm = load()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(partial(answers, llm), [ask(picture(seed)) for seed in range(4)]))
    assert tower_runs == [llm.internals.loop.thread.ident] * 4


def test_torchs_thread_count_is_left_alone(load):
    original = torch.get_num_threads()
    torch.set_num_threads(5)
    try:
        answers(load(), ask(picture(1)))
        assert torch.get_num_threads() == 5
        with ThreadPoolExecutor(1) as new_thread:
            assert new_thread.submit(torch.get_num_threads).result() == 5
    finally:
        torch.set_num_threads(original)


def test_other_requests_go_on_while_an_image_is_encoded(load, slow_tower):
    llm = load()
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(llm.chat, ask(picture(1)), PARAMS)
        assert slow_tower.started.wait(30)
        assert llm.generate("a", PARAMS)[0].finished
        assert not slow.done()
        slow_tower.may_finish.set()


def test_closing_the_engine_stops_the_tower_and_frees_it(load, slow_tower):
    llm = load()
    tower = weakref.ref(vision_of(llm).tower)
    waiting = llm.input_processor.chat(ask(picture(1)), PARAMS, ChatOptions())
    llm.engine.submit([waiting.request], lambda _: None)
    assert slow_tower.started.wait(30)

    llm.close()
    gc.collect()

    assert slow_tower.stopped.is_set()
    assert tower() is None


def test_images_are_seen_as_a_viewer_shows_them():
    gray = np.random.default_rng(0).integers(0, 256, (40, 40), np.uint16)
    clear_palette = encoded(Image.new("P", (40, 40)), transparency=0)
    white = Image.new("RGB", (40, 40), "white")
    pairs = [
        (white, encoded(Image.new("RGBA", (40, 40)))),
        (white, clear_palette),
        (Image.fromarray(gray.astype(np.uint8)), encoded(Image.fromarray(gray * 256))),
    ]
    for shown, saved in pairs:
        assert ImageFile("image", saved).pixels() == shown.convert("RGB")


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_images_are_turned_as_the_camera_says(kind):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        saved = encoded(picture(1, (90, 150)), kind, exif=exif)
        shown = ImageOps.exif_transpose(Image.open(io.BytesIO(saved)))

        assert ImageFile("image", saved).size() == shown.size
        assert ImageFile("image", saved).pixels().tobytes() == shown.tobytes()


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_huge_image_is_shrunk_as_it_is_decoded(kind, monkeypatch):
    monkeypatch.setattr(image_files, "KEPT_PIXELS", 20_000)
    image = Image.linear_gradient("L").resize((201, 301)).convert("RGB")
    file = ImageFile("image", encoded(image, kind))

    assert file.size() == (101, 151)
    np.testing.assert_allclose(np.array(file.pixels(), int), image.reduce(2), atol=3)


def test_images_that_cannot_fit_are_refused_without_being_decoded(load):
    only_a_header = data_url(encoded(picture(1))[:200])
    with pytest.raises(RequestError, match="of them for images, but the context holds 100 "):
        load(max_model_len=100).chat(ask(*[only_a_header] * 8), PARAMS)


def test_a_typed_placeholder_is_text(load):
    llm = load()
    [plain] = llm.chat(ask(picture(1)), PARAMS)
    split = ask(picture(1), text="<image><ima")
    split[0]["content"].append({"type": "text", "text": "ge>"})
    [typed] = llm.chat(split, PARAMS)

    image_token = llm.tokenizer.token_id("<image>")
    assert typed.prompt_token_ids.count(image_token) == plain.prompt_token_ids.count(image_token)


def tool_loop(*results):
    """Parallel calls, with their results in the reverse order."""
    calls = [{"id": str(i), "function": {"name": "look"}} for i in range(len(results))]
    answered = [
        {"role": "tool", "tool_call_id": str(i), "content": [image_part(image)]}
        for i, image in enumerate(results)
    ]
    question = {"role": "user", "content": "Look"}
    return [question, {"role": "assistant", "tool_calls": calls}, *reversed(answered)]


def test_the_model_sees_an_image_in_a_tools_result(load):
    first, second = load().chat([tool_loop(picture(1)), tool_loop(picture(2))], PARAMS)
    assert first.prompt_token_ids == second.prompt_token_ids
    assert first.outputs != second.outputs


def test_a_template_that_knows_only_users_images_shows_a_tools_too():
    source = (
        "{% for m in messages %}{% for part in m.content %}{{ part.text }}"
        "{{ '(<think>)' if part.type == 'image' and m.role == 'user' }}{% endfor %}"
        "{% for c in (m.tool_calls or [])[:1] %}{{ c.function | tojson }}{% endfor %}"
        "|{% endfor %}"
    )
    renderer = ChatRenderer(Tokenizer(make_tokenizer(source)), HERMES, "<think>")

    prompt = renderer.render(tool_loop("first", "second"))

    assert prompt.escaped.count("|(<think>)|") == 2
    assert prompt.images == [
        ImageSource("messages[3].content[0]", "first"),
        ImageSource("messages[2].content[0]", "second"),
    ]


def test_bad_images_are_refused(load, tmp_path):
    llm = load(limit_image_per_prompt=2)
    png = encoded(picture(1))
    path = tmp_path / "a.png"
    path.write_bytes(png)
    cases = {
        "data: URL, or come from": [f"file://{path}", str(path)],
        "damaged": map(data_url, [b"text", png[:200], encoded(picture(1), "TIFF")]),
        "base64": ["data:image/png,abc", "data:image/png;base64,a"],
        "64000000 pixels": [data_url(encoded(Image.new("1", (9000, 9000))))],
        "65536 a side": [data_url(encoded(Image.new("1", (70_000, 1))))],
    }
    for message, urls in cases.items():
        for url in urls:
            with pytest.raises(RequestError, match=message):
                llm.chat(ask(url), PARAMS)

    with pytest.raises(RequestError, match="limit_image_per_prompt"):
        llm.chat(ask(*[picture(1)] * 3), PARAMS)
    with pytest.raises(RequestError, match="reads only text"):
        load(backend="llm").chat(ask(picture(1)), PARAMS)


def test_only_allowed_hosts_are_fetched_from_and_never_through_a_redirect(load):
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", "/a.png")
            self.end_headers()
            self.wfile.write(encoded(picture(1)))

    llm = load(allowed_image_hosts="127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{host.server_port}"
        with pytest.raises(RequestError, match="allowed_image_hosts"):
            load().chat(ask(f"{url}/a.png"), PARAMS)
        with pytest.raises(RequestError, match="302"):
            llm.chat(ask(f"{url}/moved"), PARAMS)
        assert answers(llm, ask(f"{url}/a.png")) == answers(llm, ask(picture(1)))
        host.shutdown()
    assert paths == ["/moved", "/a.png"]


def test_every_protocol_and_the_benchmark_take_images(load, xllm):
    url = data_url(encoded(picture(1)))
    source = {"type": "base64", "media_type": "image/png", "data": url.split(",")[1]}

    def turn(block):
        return [{"role": "user", "content": [block, {"type": "text", "text": "Hi"}]}]

    for_chat = turn({"type": "image_url", "image_url": {"url": url, "detail": "auto"}})
    for_responses = turn({"type": "input_image", "image_url": url})
    for_messages = turn({"type": "image", "source": source})

    with in_thread(load()) as client:

        def post(path, **body):
            return client.post(path, json={"seed": 0, "ignore_eos": True, **body}).json()

        chat = post("/v1/chat/completions", messages=for_chat, max_tokens=9)
        response = post("/v1/responses", input=for_responses, max_output_tokens=9)
        message = post("/v1/messages", messages=for_messages, max_tokens=9)
        count = client.post("/v1/messages/count_tokens", json={"messages": for_messages}).json()
        workload = ["--images=2", "--clients=2", "--prompt-words=3", "--output-tokens=3"]
        status, out, _ = xllm("bench", "--url", client.base_url, *workload)

    text = chat["choices"][0]["message"]["content"]
    assert response["output"][0]["content"][0]["text"] == text
    assert message["content"][0]["text"] == text
    assert count["input_tokens"] == chat["usage"]["prompt_tokens"]
    assert status == 0
    assert "peak device memory" in out


def test_the_warm_up_runs_the_tower(load, tower_runs):
    load(enable_warm_up=True, max_tokens_per_batch=16)
    assert len(tower_runs) == 1


def test_quantization_leaves_the_tower_as_it_is(load):
    plain, quantized = (load(quantization=kind) for kind in (None, "int8"))
    np.testing.assert_array_equal(features(quantized, picture(1)), features(plain, picture(1)))
    assert quantized.chat(ask(picture(1)), PARAMS)[0].finished


def test_qwen25s_flat_config_as_it_is_published(checkpoints, tmp_path):
    nested = checkpoints["qwen2_5_vl"]
    flat = shutil.copytree(nested, tmp_path / "model")
    config = json.loads((flat / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    older = {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
    }
    (flat / "config.json").write_text(json.dumps(text | config | older))
    assert answers(LLM(flat), ask(picture(1))) == answers(LLM(nested), ask(picture(1)))

    (flat / "preprocessor_config.json").unlink()
    with pytest.raises(CheckpointError, match="preprocessor_config"):
        LLM(flat)
