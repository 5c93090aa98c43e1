"""What Triton 3.6's interpreter lacks: bfloat16, right FP8 rounding, inline PTX, and some speed."""

from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

# It keeps these types as integers, and would compute with those.
NARROW = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn}
PAIRS = {"bf16x2": torch.bfloat16, "f16x2": torch.float16}
AND_XOR = "lop3.b32 $0, $1, $2, $3, 0x6a;"


def tensor_of(array):
    return torch.from_numpy(np.array(array, order="C"))


def widened(handle):
    if handle.dtype not in NARROW:
        return handle
    return TensorHandle(
        tensor_of(handle.data).view(NARROW[handle.dtype]).float().numpy(), tl.float32
    )


def rounded(handle, dtype):
    if dtype not in NARROW:
        return TensorHandle(handle.data.astype(interpreter._get_np_dtype(dtype)), dtype)
    storage = torch.uint16 if dtype == tl.bfloat16 else torch.uint8
    return TensorHandle(tensor_of(handle.data).to(NARROW[dtype]).view(storage).numpy(), dtype)


def convert(self, source, dtype, rounding=None):
    return rounded(widened(source), dtype.scalar)


def binary_op(self, lhs, rhs, op, original=InterpreterBuilder.binary_op):
    result = original(self, widened(lhs), widened(rhs), op)
    return rounded(result, lhs.dtype) if lhs.dtype in NARROW else result


def dot(self, a, b, total, *options):
    """In float64, so that a result does not depend on its place in the tile, as on a GPU."""
    a, b = (widened(each).data.astype(np.float64) for each in (a, b))
    return TensorHandle((a @ b + total.data).astype(np.float32), tl.float32)


def inline_asm(self, ptx, constraints, values, types, is_pure, pack):
    """The instructions of `kernels.dequantize`, as the PTX manual defines them."""
    operands = [tensor_of(value.data)[..., None] for value in values]
    if ptx == AND_XOR:  # the table is the function's value at 0xF0, 0xCC and 0xAA
        assert (0xF0 & 0xCC) ^ 0xAA == 0x6A
        a, b, c = (each.int() for each in operands)
        result = (a & b) ^ c
    elif ptx.startswith("fma.rn."):
        half = PAIRS[ptx.split()[0].split(".")[2]]
        a, b, c = (each.view(half).double() for each in operands)
        result = (a * b + c).to(half).view(torch.int32)
    else:
        [half] = [PAIRS[name] for name in PAIRS if ptx == f"cvt.rn.{name}.f32 $0, $1, $1;"]
        result = torch.cat(operands * 2, dim=-1).to(half).view(torch.int32)
    return SimpleNamespace(get_result=lambda index: TensorHandle(result[..., 0].numpy(), tl.int32))


def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
    """It makes a loop's bounds with `int(array)`, which numpy 2.4 refuses."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


def remember_fields(kind, key_of):
    """Makes objects of a class by copying an earlier one's fields. Building shapes is slow."""
    known = {}

    def init(self, *arguments, original=kind.__init__):
        key = key_of(*arguments)
        if key not in known:
            original(self, *arguments)
            known[key] = dict(vars(self))
        vars(self).update(known[key])
        if kind is tl.tensor:
            self.handle = arguments[0]

    kind.__init__ = init


def install():
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = convert
    InterpreterBuilder.binary_op = binary_op
    InterpreterBuilder.create_dot = dot
    InterpreterBuilder.create_inline_asm = inline_asm
    InterpreterBuilder.get_bf16 = lambda self, value: rounded(self.get_fp32(value), tl.bfloat16)
    interpreter._patch_lang_tensor = patch_tensor

    # It would redirect the whole language anew for each call of a function, and compute each
    # integer twice for an overflow check that it then ignores.
    for function in tl.sum.fn, patch_tensor:
        interpreter._patch_lang(function)
    interpreter._patch_lang = lambda function: SimpleNamespace(restore=lambda: None)
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
    remember_fields(tl.block_type, lambda element, shape: (element.name, *map(int, shape)))
    remember_fields(tl.tensor, lambda handle, kind: kind.name)
