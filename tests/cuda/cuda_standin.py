"""The CUDA backend on CPU tensors, with Triton's interpreter and a stand-in for `torch.cuda`."""

from types import SimpleNamespace

from attrs import evolve
from triton.runtime import interpreter

from support.device_module import DeviceModule, Graph, vendor_op
from xllm.backend import Detection, hookimpl
from xllm_cuda import CAPABILITIES
from xllm_cuda.hooks import CudaHooks

API_VERSION = 1


class Cuda(DeviceModule):
    CUDAGraph = Graph

    def get_device_properties(self, index):
        return SimpleNamespace(multi_processor_count=8)


def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
    """Triton 3.6 makes a loop's bounds with `int(array)`, which numpy 2.4 refuses."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


interpreter._patch_lang_tensor = patch_tensor
interpreter.GridExecutor.__call__ = vendor_op(interpreter.GridExecutor.__call__)


@hookimpl
def xllm_detect():
    # The interpreter's products are silently wrong in bfloat16.
    capabilities = evolve(CAPABILITIES, torch_device="cpu", dtypes=("float16", "float32"))
    return Detection(priority=-5, devices=("interpreter",), capabilities=capabilities)


@hookimpl
def xllm_activate(index):
    return CudaHooks(Cuda(), index)
