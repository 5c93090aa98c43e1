"""Two new numba types, pointers and vectors, and a way to write functions on them in LLVM IR."""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

from xllm.backend import BLOCK_FORMATS
from xllm_cpu.machine import WIDTH

# llvmlite's objects, which have no type stubs.
Builder: TypeAlias = Any
Value: TypeAlias = Any
# How kernels annotate values of the numba types below.
Pointer: TypeAlias = Any
Vector: TypeAlias = Any

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
FLOATS = ir.VectorType(F32, WIDTH)
INTS = ir.VectorType(I32, WIDTH)

ELEMENTS = {
    "float32": F32,
    "float16": I16,
    "bfloat16": I16,
    "uint8": I8,
    "int8": I8,
    "int16": I16,
    "int32": I32,
    "int64": I64,
    # Words of fixed-point weights, as `codes` describes.
    "fixed16": I32,
    "fixed8": I32,
    "fixed4": I32,
    "mxfp4": I32,
    # Halves of GGUF's blocks, as `blocks` describes.
    **dict.fromkeys(BLOCK_FORMATS, I16),
}
"""How each type of element lies in memory."""


class PointerType(types.Type):  # type: ignore[misc]
    """The address of an element, with the stride from its row to the next. Nothing is checked."""

    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"Pointer[{element}]")


class VectorType(types.Type):  # type: ignore[misc]
    """`WIDTH` floats, which LLVM spreads over the host's registers."""


class _PointerModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: PointerType) -> None:
        super().__init__(manager, kind, [("address", types.voidptr), ("stride", types.int64)])


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, FLOATS)


register_model(PointerType)(_PointerModel)
register_model(VectorType)(_VectorModel)
VECTOR = VectorType("Vector")

_ADDRESS_FIELD, _STRIDE_FIELD = range(2)


class Address:
    """A pointer as code generators see it."""

    def __init__(self, builder: Builder, value: Value, element: str) -> None:
        self._builder = builder
        self.value = value
        self.element = element
        self.stride = builder.extract_value(value, _STRIDE_FIELD)

    @property
    def element_bytes(self) -> int:
        kind = ELEMENTS[self.element]
        return 4 if kind == F32 else int(kind.width) // 8

    def of(self, offset: Value, kind: Any = None) -> Value:
        """An LLVM pointer to the element at `offset`, or to a `kind` that starts there."""
        builder = self._builder
        address = builder.extract_value(self.value, _ADDRESS_FIELD)
        elements = builder.bitcast(address, ELEMENTS[self.element].as_pointer())
        element = builder.gep(elements, [offset])
        return element if kind is None else builder.bitcast(element, kind.as_pointer())

    def moved(self, offset: Value) -> "Address":
        return self._with_field(_ADDRESS_FIELD, self.of(offset, I8))

    def with_stride(self, stride: Value) -> "Address":
        return self._with_field(_STRIDE_FIELD, stride)

    def row(self, index: Value) -> "Address":
        return self.moved(self._builder.mul(index, self.stride))

    def _with_field(self, field: int, content: Value) -> "Address":
        value = self._builder.insert_value(self.value, content, field)
        return Address(self._builder, value, self.element)


def call(builder: Builder, name: str, result: Any, *arguments: Value) -> Value:
    """Call an LLVM intrinsic or a C library function."""
    prototype = ir.FunctionType(result, [argument.type for argument in arguments])
    callee = cgutils.get_or_insert_function(builder.module, prototype, name)
    return builder.call(callee, arguments)


def primitive(
    result: Any, operator: Any = None, *patterns: tuple[Any, ...]
) -> Callable[[Any], Callable[..., Any]]:
    """Make `emit(builder, *values)` a function that kernels call as `emit(*values)`.

    It gets floats as float32, integers as int64 and pointers as `Address`. `result` is a numba
    type, or a function of the arguments' types. With `operator`, it implements that for the
    argument types in `patterns`.
    """

    def define(emit: Callable[..., Value]) -> Callable[..., Any]:
        class Typing(AbstractTemplate):  # type: ignore[misc]
            key = operator or emit

            def generic(self, kinds: tuple[Any, ...], keywords: Any) -> Any:
                if patterns and not any(_matches(kinds, pattern) for pattern in patterns):
                    return None
                plain = [types.unliteral(kind) for kind in kinds]
                returned = result if isinstance(result, types.Type) else result(*plain)
                return signature(returned, *plain)

        def lower(context: Any, builder: Builder, typed: Any, values: list[Value]) -> Value:
            operands = [
                _operand(context, builder, value, kind)
                for value, kind in zip(values, typed.args, strict=True)
            ]
            returned = emit(builder, *operands)
            return context.get_dummy_value() if typed.return_type == types.void else returned

        infer_global(Typing.key, types.Function(Typing))
        for pattern in patterns or [(types.VarArg(types.Any),)]:
            lower_builtin(Typing.key, *pattern)(lower)
        return emit

    return define


def _matches(kinds: tuple[Any, ...], pattern: tuple[Any, ...]) -> bool:
    return len(kinds) == len(pattern) and all(map(isinstance, kinds, pattern))


def _operand(context: Any, builder: Builder, value: Value, kind: Any) -> Value:
    if isinstance(kind, PointerType):
        return Address(builder, value, kind.element)
    if isinstance(kind, types.Float):
        return context.cast(builder, value, kind, types.float32)
    if isinstance(kind, types.Integer):
        return context.cast(builder, value, kind, types.int64)
    return value
