"""Ranks as real processes: how they start and stop, and what happens when one is lost."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import distributed

from support import faulty_graphs
from support.checkpoints import PROSE, REAL, logprob_errors
from support.plugins import register
from support.ranks import free_address, reading_about_half
from support.servers import child_environment, until
from xllm import LLM, SamplingParams
from xllm.errors import GenerationError

LONG = SamplingParams(max_tokens=1000, n=64, ignore_eos=True)


def followers():
    return [
        child
        for child in psutil.Process().children()
        if "xllm.distributed.follower" in child.cmdline()
    ]


@pytest.mark.real
def test_a_real_model_on_two_pinned_processes_that_listen_on_loopback_until_one_is_killed():
    allowed = os.sched_getaffinity(0)
    threads = torch.get_num_threads()
    with reading_about_half():
        llm = LLM(REAL, device="cpu", dtype="float32", tp_size=2)
    assert torch.get_num_threads() == threads
    assert max(logprob_errors(llm, REAL, PROSE[5000:6000])) < 0.001

    [follower] = followers()
    sockets = [*follower.net_connections(), *psutil.Process().net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    own = os.sched_getaffinity(llm.internals.loop.thread.native_id)
    theirs = set(follower.cpu_affinity())
    assert os.sched_getaffinity(0) == allowed
    assert own | theirs == allowed
    assert not own & theirs or len(allowed) == 1

    deltas = llm.stream("a", LONG)
    next(deltas)
    follower.kill()
    with pytest.raises(GenerationError, match="rank 1 has ended"):
        list(deltas)


def test_a_rank_that_hangs_is_given_up_and_killed(tiny):
    llm = LLM(tiny, device="reference", tp_size=2, rank_timeout=4)
    deltas = llm.stream("a", LONG)
    next(deltas)
    [follower] = followers()
    follower.send_signal(signal.SIGSTOP)
    with pytest.raises(GenerationError, match="rank 1 has been silent for 4 s"):
        list(deltas)
    until(lambda: not follower.is_running())


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """The name of a backend whose graph captures fail where `faulty_graphs` says."""
    register(tmp_path / "plugins", "faulty", faulty_graphs.__name__)
    monkeypatch.syspath_prepend(tmp_path / "plugins")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")  # or the ranks set it, for later tests too
    return "faulty"


def greedy_tokens(llm, prompt_length):
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    return llm.generate(list(range(9, 9 + prompt_length)), params)[0].outputs[0].token_ids


def test_ranks_agree_on_a_failed_capture_or_all_stop(tiny, llm, faulty):
    ranks = LLM(tiny, device=faulty, tp_size=2, rank_timeout=4)
    [follower] = followers()
    for length in (faulty_graphs.FAILS_AT_THE_END_ON_RANK_1, faulty_graphs.FAILS_PART_WAY_ON_ALL):
        assert greedy_tokens(ranks, length) == greedy_tokens(llm, length)
    assert ranks.stats().device.eager_steps["capture_failed"] == 2

    with pytest.raises(GenerationError, match=r"out of step.*on rank 1.*planted fault"):
        greedy_tokens(ranks, faulty_graphs.FAILS_PART_WAY_ON_RANK_1)
    until(lambda: not follower.is_running())
    distributed.destroy_process_group()


FORKING_PROGRAM = """
import json, os, sys
from xllm import LLM, SamplingParams, XllmError

llm = LLM(sys.argv[1], device="faulty", tp_size=2)
params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
deltas = llm.stream([9], SamplingParams(max_tokens=1000, ignore_eos=True))
next(deltas)
if not os.fork():
    os.environ.pop("FREED_GRAPHS")
    for call in (lambda: list(deltas), lambda: llm.generate("a"), lambda: LLM(sys.argv[1])):
        try:
            call()
        except XllmError as error:
            print(json.dumps(str(error)))
    sys.exit()
print(os.wait()[1])
deltas.close()
print(llm.generate([9, 10], params)[0].outputs[0].token_ids)
"""


def test_a_program_under_torchrun_forks_and_frees_its_graphs_before_their_group(
    tiny, llm, faulty, tmp_path
):
    program = tmp_path / "main.py"
    program.write_text(FORKING_PROGRAM)
    host, port = free_address().split(":")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [*torchrun, f"--master-addr={host}", f"--master-port={port}", program, tiny]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "FREED_GRAPHS": str(tmp_path),
    }
    output = subprocess.check_output(command, env=environment, timeout=300)

    *errors, child_status, tokens = map(json.loads, output.splitlines())
    assert ["spawn" in error for error in errors] == [True] * 3
    assert child_status == 0
    assert tokens == greedy_tokens(llm, 2)
    for rank in (0, 1):
        assert set((tmp_path / f"rank{rank}").read_text().split()) == {"before"}


def test_a_forked_child_leaves_its_parents_ranks_alone(tiny, tmp_path):
    """Here the parent has the store and the other rank's process, which torchrun has above."""
    program = FORKING_PROGRAM.replace('"faulty"', '"reference"')
    environment = child_environment() | {"FREED_GRAPHS": str(tmp_path)}
    output = subprocess.check_output(
        [sys.executable, "-c", program, tiny], env=environment, timeout=120
    )
    *_, child_status, tokens = map(json.loads, output.splitlines())
    assert child_status == 0
    assert len(tokens) == 4


class Network:
    """Two network namespaces, 10.0.0.1 and 10.0.0.2, joined by one link and to nothing else."""

    def __init__(self, stack, folder):
        self.logs = [folder / "0.log", folder / "1.log"]
        self._stack = stack
        self._holders = []
        for command in (["unshare", "--map-root-user", "--net"], ["unshare", "--net"]):
            outer = self.inside(0) if self._holders else []
            holder = self._start(
                [*outer, *command, "sh", "-c", "echo; exec sleep 600"], stdout=subprocess.PIPE
            )
            if not holder.stdout.readline():
                pytest.skip("this system does not allow network namespaces")
            self._holders.append(holder.pid)
        self.ip(0, f"link add wire type veth peer name wire netns {self._holders[1]}")
        for node in (0, 1):
            for command in (
                f"address add 10.0.0.{node + 1}/24 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                self.ip(node, command)

    def inside(self, node):
        return [
            "nsenter",
            f"--target={self._holders[node]}",
            "--user",
            "--net",
            "--preserve-credentials",
        ]

    def ip(self, node, command):
        subprocess.run([*self.inside(node), "ip", *command.split()], check=True)

    def serve(self, node, model, *flags):
        where = [
            "--nnodes=2",
            f"--node_rank={node}",
            "--master_node_addr=10.0.0.1:19888",
            "--rank_timeout=4",
        ]
        command = [
            sys.executable,
            "-m",
            "xllm",
            "serve",
            model,
            "--device=reference",
            "--log_format=json",
        ]
        with self.logs[node].open("w") as log:
            return self._start(
                [*self.inside(node), *command, *where, *flags], stderr=log, env=child_environment()
            )

    def said(self, node, event):
        lines = (
            line
            for line in self.logs[node].read_text().splitlines(keepends=True)
            if line.endswith("}\n")
        )
        return next((line for line in map(json.loads, lines) if line["event"] == event), None)

    def curl(self, path, **body):
        data = ["-H", "Content-Type: application/json", "-d", json.dumps(body)] if body else []
        command = [
            "curl",
            "-sN",
            "--noproxy",
            "*",
            "-w",
            "\n%{http_code}",
            *data,
            f"127.0.0.1:8000{path}",
        ]
        return self._start([*self.inside(0), *command], stdout=subprocess.PIPE, text=True).stdout

    def _start(self, command, **options):
        process = self._stack.enter_context(subprocess.Popen(command, **options))
        self._stack.callback(process.kill)
        return process


@pytest.fixture
def network(tmp_path):
    if not all(map(shutil.which, ("unshare", "nsenter", "ip", "curl"))):
        pytest.skip("needs util-linux, iproute2 and curl")
    with ExitStack() as stack:
        yield Network(stack, tmp_path)


@pytest.mark.parametrize("fault", ["killed rank", "cut link"])
def test_two_nodes_serve_until_one_is_lost(tiny, llm, network, fault):
    nodes = [network.serve(node, tiny) for node in (0, 1)]
    until(lambda: network.said(0, "ready"), 180)
    reply = network.curl("/v1/completions", prompt="a", temperature=0, max_tokens=9).readline()
    [expected] = llm.generate("a", SamplingParams(temperature=0, max_tokens=9))
    assert json.loads(reply)["choices"][0]["text"] == expected.outputs[0].text

    endless = {"max_tokens": 1000, "n": 64, "ignore_eos": True}
    stream = network.curl("/v1/completions", prompt="a", stream=True, **endless)
    stream.readline()
    if fault == "killed rank":
        nodes[1].kill()
    else:
        network.ip(1, "link set wire down")
    assert "the engine has failed" in stream.read()
    assert network.curl("/health").read().endswith("503")
    assert all(node.wait(30) for node in nodes)


def complaints(network, model, other_model, *other_flags):
    """The logs of two nodes that must both refuse to start."""
    nodes = [network.serve(0, model), network.serve(1, other_model, *other_flags)]
    assert [node.wait(180) for node in nodes] == [1, 1]
    return [log.read_text() for log in network.logs]


def test_nodes_with_other_settings_or_quantization_say_how_they_differ(tiny, network, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "quantized")
    config = json.loads((other / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    (other / "config.json").write_text(json.dumps(config))

    for log in complaints(network, tiny, other, "--max-model-len=99"):
        assert re.search("max_model_len is .*99 on rank 1", log)
        assert "the model's quantization_config is" in log


def test_nodes_with_other_weights_say_so(tiny, network, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "tuned")
    weights = load_file(tiny / "model.safetensors")
    weights["lm_head.weight"] = weights["lm_head.weight"] * 1.01
    save_file(weights, other / "model.safetensors")

    for log in complaints(network, tiny, other):
        assert "the digest of the weights is" in log
