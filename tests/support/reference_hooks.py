"""The reference's ops behind their named hooks, from which tests make plugins of their own."""

from xllm.backend import HostStream, hookimpl, host_memory
from xllm.backend.ops.activation import Gated
from xllm.backend.ops.linear import Projection
from xllm.backend.reference.sampler import sample


class ReferenceHooks:
    @hookimpl
    def xllm_stream(self):
        return HostStream()

    @hookimpl
    def xllm_memory_info(self):
        return host_memory()

    @hookimpl
    def xllm_op(self, target, spec, weights):
        return spec.reference(target, **weights)

    @hookimpl
    def xllm_attention(self, target, spec):
        attention = spec.reference(target)
        attention.capturable = True  # the graphs of tests run the step again
        return attention

    @hookimpl
    def xllm_linear(self, target, weight, bias):
        return Projection(target, weight, bias)

    @hookimpl
    def xllm_gated_activation(self, activation):
        return Gated(activation)

    @hookimpl
    def xllm_sampler(self):
        return sample
