"""Graph capture as tapes of launches."""

from unittest.mock import Mock

import pytest
import torch
from torch.profiler import profile

from xllm.backend import Bucket, CaptureError, StepInputs, StepOutputs

INPUTS = StepInputs(None, None, None, [], 8)


def capture(backend, function, x):
    return backend.graphs().capture(lambda _: StepOutputs(function(x), []), INPUTS, Bucket(8))


@pytest.mark.parametrize("between", [torch.exp, lambda x: x.mul_(2), lambda x: x.double()])
def test_a_torch_op_between_kernels_is_refused_not_dropped(backend, between):
    linear = backend.linear(torch.eye(8))
    with pytest.raises(CaptureError):
        capture(backend, lambda x: linear(between(linear(x))), torch.ones(8, 8))


def test_the_ops_of_transformers_rope_are_replayed_with_torchs_bits(backend):
    table = torch.randn(20, 1, 6)
    positions = torch.zeros(8, dtype=torch.int32)

    def rotate(x):
        heads = x.view(8, 1, 3, 6).transpose(1, 2)
        angles = table.index_select(0, positions).unsqueeze(1)
        halves = torch.cat((-heads[..., 3:], heads[..., :3]), dim=-1)
        return heads * angles + halves * angles

    x = torch.randn(8, 18)
    replay = capture(backend, rotate, x)
    positions.copy_(torch.arange(8) * 2)
    assert replay(INPUTS).hidden.equal(rotate(x))


def test_a_replay_allocates_nothing_and_leaves_padding_alone(backend):
    double = backend.linear(2 * torch.eye(8))
    x = torch.ones(8, 8)
    replay = capture(backend, lambda x: double(double(double(x))), x)
    replay(INPUTS)

    x.fill_(3)
    with profile(profile_memory=True) as recorded:
        hidden = replay(INPUTS._replace(live=5)).hidden
    assert not any(event.cpu_memory_usage for event in recorded.events())
    assert hidden[:, 0].tolist() == [24] * 5 + [8] * 3


@pytest.mark.parametrize("rows", [1, 5, 64, 65])
def test_a_heads_graph_has_its_bits(backend, rows):
    linear = backend.linear(torch.randn(37, 8))

    def head(hidden):
        return linear(hidden * 0.5)

    graph = backend.graphs().head_graph(head)
    graph(torch.randn(3, 8))
    hidden = torch.randn(rows, 8)

    assert graph(hidden).equal(head(hidden))


def test_a_head_is_called_only_to_capture_it(backend):
    head = Mock(side_effect=backend.linear(torch.eye(8)))
    graph = backend.graphs().head_graph(head)
    for rows in (1, 2, 3):
        graph(torch.ones(rows, 8))

    assert head.call_count == 1


def test_a_head_that_no_tape_can_hold_runs_eagerly(backend):
    hidden = torch.randn(2, 8)

    assert backend.graphs().head_graph(torch.exp)(hidden).equal(hidden.exp())
