"""Ranks as real processes: how they start, what they listen on, and what happens when one is lost."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
from contextlib import ExitStack

import psutil
import pytest
from safetensors.torch import load_file, save_file

from support.checkpoints import PROSE, REAL, logprob_errors
from support.plugins import register
from support.ranks import free_address, reading_about_half
from support.servers import child_environment, until
from xllm import LLM, SamplingParams
from xllm.errors import GenerationError

LONG = SamplingParams(max_tokens=1000, n=64, ignore_eos=True)


def workers():
    return [
        child
        for child in psutil.Process().children()
        if "xllm.distributed.follower" in child.cmdline()
    ]


@pytest.mark.real
def test_a_real_model_on_two_pinned_processes_that_listen_on_loopback_until_one_is_killed():
    allowed = os.sched_getaffinity(0)
    with reading_about_half():
        llm = LLM(REAL, device="cpu", dtype="float32", tp_size=2)
    assert max(logprob_errors(llm, REAL, PROSE[5000:6000])) < 0.001

    [worker] = workers()
    sockets = [*worker.net_connections(), *psutil.Process().net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    own, theirs = os.sched_getaffinity(llm._loop._thread.native_id), set(worker.cpu_affinity())
    assert os.sched_getaffinity(0) == own | theirs == allowed
    assert not own & theirs or len(allowed) == 1

    next(deltas := llm.stream("a", LONG))
    worker.kill()
    with pytest.raises(GenerationError, match="rank 1 has ended"):
        list(deltas)


def test_a_rank_that_hangs_is_given_up_and_killed(tiny):
    llm = LLM(tiny, device="reference", tp_size=2, rank_timeout=4)
    next(deltas := llm.stream("a", LONG))
    [worker] = workers()
    worker.send_signal(signal.SIGSTOP)
    with pytest.raises(GenerationError, match="rank 1 has been silent for 4 s"):
        list(deltas)
    until(lambda: not worker.is_running())


def test_torchrun_runs_one_program_as_all_ranks_on_a_vendors_collective(tiny, llm, tmp_path):
    """To torch, `cpu:gloo` is one more collective, so it takes the way that nccl, hccl and cncl take."""
    plugin = """
        from xllm.backend import Capabilities, Detection, hookimpl
        API_VERSION = 1
        @hookimpl
        def xllm_detect():
            return Detection(priority=-5, devices=("vendor",), capabilities=Capabilities(collective="cpu:gloo"))
    """
    (tmp_path / "vendor.py").write_text(textwrap.dedent(plugin))
    register(tmp_path, "vendor", "vendor")
    (tmp_path / "main.py").write_text(
        f"from xllm import *\nllm = LLM({str(tiny)!r}, device='vendor', tp_size=2)\n"
        "print(llm.generate('a', SamplingParams(temperature=0, max_tokens=9))[0].outputs[0].token_ids)"
    )
    host, port = free_address().split(":")
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        f"--master-addr={host}",
        f"--master-port={port}",
    ]
    output = subprocess.check_output([sys.executable, *launcher, tmp_path / "main.py"], timeout=300)
    assert (
        json.loads(output)
        == llm.generate("a", SamplingParams(temperature=0, max_tokens=9))[0].outputs[0].token_ids
    )


class Network:
    """Two network namespaces, 10.0.0.1 and 10.0.0.2, joined by one link and to nothing else."""

    def __init__(self, stack, folder):
        self._stack, self.logs = stack, [folder / "0.log", folder / "1.log"]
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
    reply = json.loads(
        network.curl("/v1/completions", prompt="a", temperature=0, max_tokens=9).readline()
    )
    assert (
        reply["choices"][0]["text"]
        == llm.generate("a", SamplingParams(temperature=0, max_tokens=9))[0].outputs[0].text
    )

    (
        stream := network.curl(
            "/v1/completions", prompt="a", stream=True, max_tokens=1000, n=64, ignore_eos=True
        )
    ).readline()
    nodes[1].kill() if fault == "killed rank" else network.ip(1, "link set wire down")
    assert "the engine has failed" in stream.read()
    assert network.curl("/health").read().endswith("503")
    assert all(node.wait(30) for node in nodes)


@pytest.mark.parametrize(
    "difference", ["max_model_len is .*99 on rank 1", "the digest of the weights is"]
)
def test_nodes_that_differ_say_how(tiny, network, tmp_path, difference):
    other = [tiny, "--max-model-len=99"]
    if "weights" in difference:
        other = [shutil.copytree(tiny, tmp_path / "tuned")]
        weights = load_file(tiny / "model.safetensors")
        save_file(
            weights | {"lm_head.weight": weights["lm_head.weight"] * 1.01},
            other[0] / "model.safetensors",
        )
    nodes = [network.serve(0, tiny), network.serve(1, *other)]
    assert [node.wait(180) for node in nodes] == [1, 1]
    assert all(re.search(difference, log.read_text()) for log in network.logs)
