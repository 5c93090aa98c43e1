"""A backend whose device takes no time: it computes nothing, and samples tokens from noise.

The whole engine runs above it, so what a token costs here is what xllm adds to a real device.
"""

import numpy as np
import torch

from xllm.backend import Bucket, Capabilities, Detection, Sampled, StepOutputs, hookimpl

API_VERSION = 1
_FIRST_TOKEN = 1000  # above a tokenizer's special tokens and single bytes


@hookimpl
def xllm_detect():
    capabilities = Capabilities(own_process=True, asynchronous=True, tokens_per_batch=8192)
    return Detection(priority=-50, devices=("null",), capabilities=capabilities)


@hookimpl
def xllm_linear(spec):
    return _Zeros(spec.outputs)


@hookimpl
def xllm_embedding(weight):
    return _Zeros(len(weight))


@hookimpl
def xllm_attention():
    return _Attention()


@hookimpl
def xllm_graphs():
    return _Graphs()


@hookimpl
def xllm_sampler(vocab_size):
    first = _FIRST_TOKEN if vocab_size > 2 * _FIRST_TOKEN else 0
    nothing = torch.empty(0)

    def sample(logits, batch):
        tokens = first + np.abs(batch.key[:, 0] % (vocab_size - first))
        return Sampled(torch.from_numpy(tokens), nothing, nothing, nothing)

    return sample


class _Zeros:
    """Stands for any matrix. Only the output head is ever called, since it is in no graph."""

    def __init__(self, outputs):
        self._row = torch.zeros(1, outputs)

    def __call__(self, rows):
        return self._row.expand(len(rows), -1)


class _Attention:
    """It keeps no cache."""

    bytes_per_page = 1024

    def allocate(self, pages):
        return [torch.empty(0)]

    def plan(self, layout, bucket):
        return None


class _Graphs:
    """Their replays do nothing, so the model never runs."""

    def bucket(self, layout):
        return Bucket(len(layout.slots))

    def capture(self, step, inputs, bucket):
        hidden = torch.zeros(1, 1).expand(bucket.tokens, 1)
        return lambda inputs: StepOutputs(hidden, inputs.caches)
