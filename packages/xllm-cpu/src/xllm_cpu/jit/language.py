"""Two new numba types, and a way to write functions on them as LLVM instructions."""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

from xllm_cpu.machine import WIDTH

# llvmlite's objects, which have no type stubs.
Builder: TypeAlias = Any
Value: TypeAlias = Any
# How kernels annotate values of the numba types below.
Pointer: TypeAlias = Any
Vector: TypeAlias = Any

I8, I16, I32, I64, F32 = (
    ir.IntType(8),
    ir.IntType(16),
    ir.IntType(32),
    ir.IntType(64),
    ir.FloatType(),
)
FLOATS = ir.VectorType(F32, WIDTH)
ELEMENTS = {
    "float32": F32,
    "float16": I16,
    "bfloat16": I16,
    "uint8": I8,
    "int32": I32,
    "int64": I64,
}
ELEMENTS |= dict.fromkeys(("fixed16", "fixed8", "fixed4"), I32)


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


class Address:
    """A pointer as code generators see it."""

    def __init__(self, b: Builder, value: Value, element: str) -> None:
        self.b, self.value, self.element = b, value, element
        self.stride = b.extract_value(value, 1)

    def of(self, offset: Value, kind: Any = None) -> Value:
        """An LLVM pointer to the element at `offset`, or to a `kind` that starts there."""
        start = self.b.bitcast(
            self.b.extract_value(self.value, 0), ELEMENTS[self.element].as_pointer()
        )
        element = self.b.gep(start, [offset])
        return element if kind is None else self.b.bitcast(element, kind.as_pointer())

    def moved(self, offset: Value) -> "Address":
        return Address(
            self.b, self.b.insert_value(self.value, self.of(offset, I8), 0), self.element
        )

    def row(self, index: int) -> "Address":
        return self.moved(self.b.mul(I64(index), self.stride))


def call(b: Builder, name: str, result: Any, *arguments: Value) -> Value:
    """Call an LLVM intrinsic or a C library function."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), arguments)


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
                if patterns and not any(
                    len(p) == len(kinds) and all(map(isinstance, kinds, p)) for p in patterns
                ):
                    return None
                plain = [types.unliteral(kind) for kind in kinds]
                return signature(
                    result if isinstance(result, types.Type) else result(*plain), *plain
                )

        def lower(context: Any, b: Builder, sig: Any, values: list[Value]) -> Value:
            value = emit(
                b, *(_operand(context, b, *pair) for pair in zip(values, sig.args, strict=True))
            )
            return context.get_dummy_value() if sig.return_type == types.void else value

        infer_global(Typing.key, types.Function(Typing))
        for pattern in patterns or [(types.VarArg(types.Any),)]:
            lower_builtin(Typing.key, *pattern)(lower)
        return emit

    return define


def _operand(context: Any, b: Builder, value: Value, kind: Any) -> Value:
    if isinstance(kind, PointerType):
        return Address(b, value, kind.element)
    if isinstance(kind, types.Float | types.Integer):
        return context.cast(
            b, value, kind, types.float32 if isinstance(kind, types.Float) else types.int64
        )
    return value
