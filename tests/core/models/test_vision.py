import base64
import io
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor

from support.checkpoints import chosen
from support.servers import in_thread
from support.vision import VISION_FAMILIES, write_vision_checkpoint
from xllm import LLM, RequestError, SamplingParams
from xllm.errors import BackendError, CheckpointError
from xllm.models.families.idefics import Idefics3Vision

PARAMS = SamplingParams(seed=0, max_tokens=8, logprobs=0, ignore_eos=True)


def picture(seed, size=(90, 60)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def ask(*images, text="What is the value of this expression?"):
    parts = [
        {"type": "image_url", "image_url": {"url": i}}
        if isinstance(i, str)
        else {"type": "image", "image": i}
        for i in images
    ]
    return [
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "Look at the following: " * 3},
                *parts,
                {"type": "text", "text": text},
            ],
        }
    ]


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return {
        family: write_vision_checkpoint(tmp_path_factory.mktemp(family), family)
        for family in VISION_FAMILIES
    }


@pytest.fixture
def load(checkpoints):
    return partial(LLM, checkpoints["idefics3"], device="cpu", max_cache_size=2**23)


def judged(folder, family, tokens, images):
    model, ids = (
        AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32),
        torch.tensor([tokens]),
    )
    if family == "idefics3":
        inputs = AutoProcessor.from_pretrained(folder).image_processor(
            [images], return_tensors="pt"
        )
    else:
        inputs = AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
        inputs["mm_token_type_ids"] = (ids == model.config.image_token_id).int()
    with torch.no_grad():
        return model(ids, **inputs).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_two_images_in_chunks_match_transformers(checkpoints, family, device):
    llm, images = (
        LLM(checkpoints[family], device=device, max_tokens_per_batch=7),
        [picture(1), picture(2, (50, 130))],
    )
    bias = {llm.input_processor.tokenizer.token_id(VISION_FAMILIES[family]): -100}
    [output] = llm.chat(
        ask(*images),
        SamplingParams(seed=0, max_tokens=8, logprobs=0, prompt_logprobs=0, logit_bias=bias),
    )
    tokens = output.prompt_token_ids + output.outputs[0].token_ids
    got = chosen(tokens[1:], output.prompt_logprobs[1:] + output.outputs[0].logprobs)
    assert llm.kind == "vlm"
    assert got == pytest.approx(
        judged(checkpoints[family], family, tokens, images).tolist(), abs=1e-3
    )


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_same_request_same_answer(checkpoints, family):
    chats = [
        ask(picture(1)),
        ask(picture(1), text="Another"),
        ask(picture(2), picture(1)),
        [{"role": "user", "content": "Hi"}],
    ]
    alone = LLM(
        checkpoints[family],
        device="cpu",
        enable_graph=False,
        enable_prefix_cache=False,
        max_seqs_per_batch=1,
    )
    crowd = LLM(
        checkpoints[family], device="cpu", max_tokens_per_batch=13, enable_schedule_overlap=True
    )
    assert [o.outputs for o in crowd.chat(chats, PARAMS)] == [
        o.outputs for o in alone.chat(chats, PARAMS)
    ]
    assert min(crowd.stats().device.graph_replays, crowd.stats().device.eager_steps["images"]) > 0


def test_the_same_image_is_encoded_once_and_another_shares_no_page_from_there_on(load, monkeypatch):
    calls, encode, llm = [], Idefics3Vision.encode, load()
    monkeypatch.setattr(
        Idefics3Vision, "encode", lambda *arguments: calls.append(1) or encode(*arguments)
    )
    first, again, other = (
        llm.chat(ask(data_url(encoded(picture(seed)))), PARAMS)[0] for seed in (1, 1, 2)
    )
    start = first.prompt_token_ids.index(llm.tokenizer.token_id("<image>"))
    assert (len(calls), other.prompt_token_ids) == (2, first.prompt_token_ids)
    assert 0 < other.num_cached_tokens <= start < again.num_cached_tokens
    assert again.outputs == first.outputs != other.outputs


def test_other_requests_go_on_while_an_image_is_encoded(load, monkeypatch):
    started, release, encode, llm = (
        threading.Event(),
        threading.Event(),
        Idefics3Vision.encode,
        load(),
    )
    monkeypatch.setattr(
        Idefics3Vision, "encode", lambda *a: [started.set(), release.wait(30), encode(*a)][-1]
    )
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(llm.chat, ask(picture(1)), PARAMS)
        assert started.wait(30)
        assert (llm.generate("a", PARAMS)[0].finished, slow.done()) == (True, False)
        release.set()


def test_images_are_seen_as_a_viewer_shows_them(load):
    llm, exif = load(), Image.Exif()
    exif[0x0112] = 6  # turn clockwise
    gray = np.random.default_rng(0).integers(0, 256, (40, 40), np.uint16)
    pairs = [
        (picture(1), encoded(picture(1).transpose(Image.Transpose.ROTATE_90), exif=exif)),
        (Image.new("RGB", (40, 40), "white"), encoded(Image.new("RGBA", (40, 40)))),
        (Image.fromarray(gray.astype(np.uint8)), encoded(Image.fromarray(gray * 256))),
    ]
    for shown, saved in pairs:
        assert (
            llm.chat(ask(data_url(saved)), PARAMS)[0].outputs
            == llm.chat(ask(shown), PARAMS)[0].outputs
        )


def test_bad_images_are_refused(load, tmp_path):
    llm, png = load(limit_image_per_prompt=2), encoded(picture(1))
    (tmp_path / "a.png").write_bytes(png)
    cases = {
        "data: URL, or come from": [ask(f"file://{tmp_path}/a.png"), ask(str(tmp_path / "a.png"))],
        "damaged": [
            ask(data_url(b"text")),
            ask(data_url(png[:200])),
            ask(data_url(encoded(picture(1), "TIFF"))),
        ],
        "base64": [ask("data:image/png,abc"), ask("data:image/png;base64,a")],
        "64000000 pixels": [ask(data_url(encoded(Image.new("1", (9000, 9000)))))],
        "limit_image_per_prompt": [ask(*[picture(1)] * 3)],
        "<image> in its text": [ask(picture(1), text="<image>")],
    }
    for message, chats in cases.items():
        for chat in chats:
            with pytest.raises(RequestError, match=message):
                llm.chat(chat, PARAMS)
    with pytest.raises(RequestError, match="'image' is not supported"):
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

    with HTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        url, llm = f"http://127.0.0.1:{host.server_port}", load(allowed_image_hosts="127.0.0.1")
        with pytest.raises(RequestError, match="allowed_image_hosts"):
            load().chat(ask(f"{url}/a.png"), PARAMS)
        with pytest.raises(RequestError, match="302"):
            llm.chat(ask(f"{url}/moved"), PARAMS)
        assert (
            llm.chat(ask(f"{url}/a.png"), PARAMS)[0].outputs
            == llm.chat(ask(picture(1)), PARAMS)[0].outputs
        )
        host.shutdown()
    assert paths == ["/moved", "/a.png"]


def test_every_protocol_and_the_benchmark_take_images(load, xllm):
    url, body = data_url(encoded(picture(1))), {"seed": 0, "ignore_eos": True}
    blocks = {
        "chat": {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        "responses": {"type": "input_image", "image_url": url},
        "messages": {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": url.split(",")[1]},
        },
    }
    turn = {
        name: [{"role": "user", "content": [block, {"type": "text", "text": "Hi"}]}]
        for name, block in blocks.items()
    }
    with in_thread(load()) as client:
        chat = client.post(
            "/v1/chat/completions", json=body | {"messages": turn["chat"], "max_tokens": 9}
        ).json()
        response = client.post(
            "/v1/responses", json=body | {"input": turn["responses"], "max_output_tokens": 9}
        ).json()
        message = client.post(
            "/v1/messages", json=body | {"messages": turn["messages"], "max_tokens": 9}
        ).json()
        count = client.post(
            "/v1/messages/count_tokens", json={"messages": turn["messages"]}
        ).json()["input_tokens"]
        status, out, _ = xllm(
            "bench",
            "--url",
            client.base_url,
            "--images=2",
            "--clients=2",
            "--prompt-words=3",
            "--output-tokens=3",
        )
    text = chat["choices"][0]["message"]["content"]
    assert text == response["output"][0]["content"][0]["text"] == message["content"][0]["text"]
    assert (count, status, "peak device memory" in out) == (chat["usage"]["prompt_tokens"], 0, True)


def test_a_backend_that_cannot_run_images_says_so_at_load(checkpoints, install):
    install("acme", capabilities="static_shapes=True")
    with pytest.raises(BackendError, match="--backend llm"):
        LLM(checkpoints["idefics3"], device="acme")


def test_qwen25s_flat_config_as_it_is_published(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["qwen2_5_vl"], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    older = {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
    }
    (folder / "config.json").write_text(json.dumps(text | config | older))
    first, second = (
        LLM(each).chat(ask(picture(1)), PARAMS)[0].outputs
        for each in (folder, checkpoints["qwen2_5_vl"])
    )
    assert first == second
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(CheckpointError, match="preprocessor_config"):
        LLM(folder)
