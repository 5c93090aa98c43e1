"""The routes that pause, sleep, and load weights or adapters."""

import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from support.adapters import base_model, train
from support.checkpoints import write_retrained
from support.servers import in_thread, metrics, until
from xllm import LLM
from xllm.server.admin import ACTIONS

ADMIN = {"authorization": "Bearer root"}


@pytest.fixture
def client(tiny, order):
    settings = {"max_cache_size": 2**22, "enable_lora": True, "enable_self_check": False}
    with LLM(tiny, device="puppet", **settings) as llm, in_thread(llm, admin_key="root") as client:
        yield client


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as threads:
        yield threads


def admin(client, path, **body):
    return client.post(path, headers=ADMIN, json=body or None)


def complete(client, **fields):
    body = {"prompt": "Hello", "temperature": 0, "max_tokens": 8, "ignore_eos": True}
    return client.post("/v1/completions", json=body | fields)


def text_of(response):
    return response.raise_for_status().json()["choices"][0]["text"]


@pytest.fixture
def in_flight(client, order, threads):
    """A request that has begun, and that takes long until `order("")`."""
    order("slow")
    request = threads.submit(complete, client, max_tokens=200)
    until(lambda: metrics(client)["xllm_running_sequences"])
    yield request
    order("")


@pytest.mark.parametrize("path", ACTIONS)
def test_the_routes_are_off_without_an_admin_key(llm, path):
    with in_thread(llm) as client:
        response = client.request("GET" if path.startswith("/is_") else "POST", path)
    assert response.status_code == 404
    assert "--admin-key" in response.text


def test_each_key_opens_its_own_routes_only(llm):
    user = {"authorization": "Bearer user"}
    with in_thread(llm, api_key="user", admin_key="root") as client:
        for path in ACTIONS:
            assert client.post(path).status_code == 401
            assert client.post(path, headers=user).status_code == 401
        assert client.get("/v1/models", headers=ADMIN).status_code == 401
        assert client.get("/is_paused", headers=ADMIN).status_code == 200


def test_a_sleeping_model_refuses_requests_until_it_is_woken(client):
    before = text_of(complete(client))
    assert client.post("/sleep?level=2", headers=ADMIN).json()["is_sleeping"]
    assert complete(client).status_code == 503
    assert client.get("/health").status_code == 200
    assert metrics(client)["xllm_model_loaded"] == 0

    assert not admin(client, "/wake_up").json()["is_sleeping"]
    assert text_of(complete(client)) == before


def test_a_request_that_a_pause_holds_gets_the_new_weights(client, tiny, tmp_path, threads):
    before = text_of(complete(client))
    admin(client, "/pause").raise_for_status()
    held = threads.submit(complete, client)
    until(lambda: metrics(client)["xllm_active_requests"])

    newer = write_retrained(tiny, tmp_path / "newer")
    admin(client, "/update_weights", checkpoint_path=str(newer)).raise_for_status()
    assert not held.done()
    admin(client, "/resume").raise_for_status()
    assert text_of(held.result()) != before
    assert held.result().json()["model"] == "tiny"


@pytest.mark.parametrize("path", ["/pause", "/sleep"])
def test_requests_in_flight_finish_first(client, in_flight, order, threads, path):
    waiting = threads.submit(admin, client, path)
    assert not wait([waiting], 0.1).done
    order("")
    assert waiting.result().status_code == 200
    assert in_flight.result().json()["usage"]["completion_tokens"] == 200


def test_mode_abort_ends_the_requests_in_flight(client, in_flight):
    client.post("/pause?mode=abort", headers=ADMIN, json={"model": "tiny"}).raise_for_status()
    assert in_flight.result().status_code == 503


def test_mode_keep_holds_them_until_resume(client, in_flight, order):
    admin(client, "/pause", mode="keep").raise_for_status()
    order("")
    assert not wait([in_flight], 1).done
    assert admin(client, "/sleep").status_code == 409

    admin(client, "/resume").raise_for_status()
    assert text_of(in_flight.result()) == text_of(complete(client, max_tokens=200))


def test_an_adapter_is_loaded_outlives_sleep_and_is_unloaded(client, tiny, tmp_path):
    train(base_model(tiny), tmp_path / "adapter")
    path = str(tmp_path / "adapter")
    admin(client, "/v1/load_lora_adapter", lora_name="mine", lora_path=path).raise_for_status()
    adapted = text_of(complete(client, model="mine"))
    assert adapted != text_of(complete(client))

    admin(client, "/sleep")
    admin(client, "/wakeup")
    assert text_of(complete(client, model="mine")) == adapted

    admin(client, "/sleep")
    shutil.rmtree(path)
    assert admin(client, "/wakeup").status_code == 400
    admin(client, "/v1/unload_lora_adapter", lora_name="mine").raise_for_status()
    admin(client, "/wakeup").raise_for_status()
    assert complete(client, model="mine").status_code == 404


def test_bad_arguments_name_their_cause_and_change_nothing(client, tmp_path):
    cases = {
        "mode": admin(client, "/pause", mode="soon"),
        "checkpoint_path: is required": admin(client, "/update_weights"),
        "config.json": admin(client, "/update_weights", checkpoint_path=str(tmp_path)),
        "name of a model": admin(client, "/v1/load_lora_adapter", lora_name="tiny"),
    }
    for cause, response in cases.items():
        assert response.status_code == 400
        assert cause in response.text
    assert complete(client).status_code == 200
