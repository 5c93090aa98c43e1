"""One server with several models."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from attrs import evolve

from support.checkpoints import write_checkpoint, write_retrained
from support.servers import as_process, in_thread, metrics
from xllm import LLM
from xllm.backend import MemoryInfo
from xllm.backend.active import Backend
from xllm.cli import _parse
from xllm.errors import ConfigError

NAMES = ["a", "b", "c"]


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    """Three models that answer differently."""
    parent = tmp_path_factory.mktemp("several")
    return [write_retrained(tiny, parent / name, seed) for seed, name in enumerate(NAMES)]


@pytest.fixture
def llms(folders, tiny):
    settings = {"device": "reference", "enable_self_check": False, "tokenizer": tiny}
    with ExitStack() as stack:
        yield [stack.enter_context(LLM(each, asleep=True, **settings)) for each in folders]


def complete(client, name):
    body = {"model": name, "prompt": "Hello", "temperature": 0, "max_tokens": 8}
    return client.post("/v1/completions", json=body)


def text(client, name):
    return complete(client, name).raise_for_status().json()["choices"][0]["text"]


def loaded(llms):
    return [llm.name for llm in llms if not llm.is_sleeping]


def test_each_name_gets_its_own_model_on_first_use(llms):
    with in_thread(*llms) as client:
        assert [card["id"] for card in client.get("/v1/models").json()["data"]] == NAMES
        assert loaded(llms) == []

        assert complete(client, "b").json()["model"] == "b"
        assert loaded(llms) == ["b"]
        assert metrics(client)["xllm_model_loaded:a"] == 0
        assert metrics(client)["xllm_running_sequences:b"] == 0

        assert len({text(client, name) for name in NAMES}) == 3
        assert text(client, None) == text(client, "a")


def test_an_unknown_name_gets_404(llms):
    with in_thread(*llms) as client:
        response = complete(client, "d")
        assert client.get("/v1/models/d").status_code == 404
    assert response.status_code == 404
    assert "'a', 'b', 'c'" in response.json()["error"]["message"]


def test_the_least_recently_used_makes_way_when_memory_is_short(llms, monkeypatch):
    def memory_for_two(backend):
        return MemoryInfo(free=2**30 if len(loaded(llms)) < 2 else 1000, total=2**30)

    monkeypatch.setattr(Backend, "memory_info", memory_for_two)
    for llm in llms:
        llm.settings = evolve(llm.settings, max_cache_size=2**20)
    with in_thread(*llms) as client:
        for name in "a", "b", "a", "c":
            text(client, name)
    assert loaded(llms) == ["a", "c"]


def test_a_crowd_is_answered_though_one_model_fits_at_a_time(llms):
    with in_thread(*llms, max_loaded_models=1) as client, ThreadPoolExecutor(9) as threads:
        alone = [text(client, name) for name in NAMES]
        together = list(threads.map(lambda name: text(client, name), NAMES * 4))
    assert together == alone * 4
    assert len(loaded(llms)) == 1


def test_a_model_that_cannot_load_fails_only_its_own_requests(llms, tmp_path):
    folder = write_checkpoint(tmp_path / "broken")
    with LLM(folder, device="reference", asleep=True) as broken:
        (folder / "model.safetensors").write_bytes(b"")
        with in_thread(broken, llms[0]) as client:
            assert complete(client, "broken").status_code == 503
            assert complete(client, "a").status_code == 200
            assert client.get("/health").status_code == 200


def test_two_models_cannot_have_one_name(llms):
    with pytest.raises(ConfigError, match="have the name a"), in_thread(llms[0], llms[0]):
        pass


def test_a_config_file_gives_each_model_its_settings(folders, tiny, tmp_path):
    a, b, _ = (json.dumps(str(folder)) for folder in folders)
    lines = [
        "device: reference",
        f"tokenizer: {json.dumps(str(tiny))}",
        "max-model-len: 100",
        "",
        "models:",
        f"  - {a}",
        f"  - {{model: {b}, model_id: vectors, task: embed, max_model_len: 50, lazy-load: true}}",
    ]
    config = tmp_path / "models.yaml"
    config.write_bytes("\r\n".join(lines).encode("utf-8-sig"))

    with as_process(tmp_path / "log", "--config", config, "--max-model-len=80") as (_, client):

        def lengths():
            cards = client.get("/v1/models").json()["data"]
            return {card["id"]: card.get("max_model_len") for card in cards}

        assert lengths() == {"a": 80, "vectors": None}
        client.post("/v1/embeddings", json={"model": "vectors", "input": "Hi"}).raise_for_status()
        assert lengths() == {"a": 80, "vectors": 50}


def test_the_command_line_wins_over_the_file(tmp_path):
    (tmp_path / "file").write_text(
        "{model: A, port: 1, host: h, plugin_options: {cpu: {threads: 1}}}"
    )
    arguments = _parse(["serve", "B", "C", "--config", str(tmp_path / "file"), "--port=2"])
    assert (arguments.model, arguments.more_models, arguments.entries) == ("B", ["C"], [])
    assert (arguments.host, arguments.port) == ("h", 2)
    assert json.loads(arguments.plugin_options) == {"cpu": {"threads": 1}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("models: [", "cannot read"),
        ("- A", "must hold settings"),
        ("models: A", "must be a list"),
        ("models: [{dtype: float32}]", "model: NAME"),
        ("models: [{model: A, port: 1}]", "port is a setting of the whole server"),
        ("prot: 1", "--prot"),
    ],
)
def test_a_bad_config_file_is_refused(xllm, tmp_path, content, message):
    (tmp_path / "file").write_text(content)
    outcome = xllm("serve", "--config", tmp_path / "file")
    assert outcome.status == 2
    assert message in outcome.errors
