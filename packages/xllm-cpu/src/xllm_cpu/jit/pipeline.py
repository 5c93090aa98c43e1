"""From Python to machine code: numba types and lowers each function, and LLVM sees a kernel once.

Left to itself, numba optimizes and assembles each function together with all that it calls, so the
register tile would be compiled again for every function on the way to it.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, codegen, compiler, typed_passes, untyped_passes
from numba.core.registry import cpu_target

from xllm_cpu import machine
from xllm_cpu.jit.language import I8, call

ENTRY = "entry"
"""The one symbol that a kernel's machine code exports."""

_NEEDLESS_PASSES = (
    untyped_passes.WithLifting,
    untyped_passes.RewriteDynamicRaises,
    untyped_passes.FindLiterallyCalls,
    untyped_passes.LiteralPropagationSubPipelinePass,
    typed_passes.NopythonRewrites,
    typed_passes.NoPythonSupportedFeatureValidation,
    typed_passes.DumpParforDiagnostics,
)
"""They serve arrays, exceptions and other things that kernels do not have."""


class _Unoptimized(codegen.CodeLibrary):  # type: ignore[misc]
    """One function's LLVM IR as numba wrote it, and the libraries of its callees."""

    has_dynamic_globals = False

    def __init__(self, generator: Any) -> None:
        super().__init__(generator, "kernel")
        self.modules: list[Any] = []
        self.callees: list[Any] = []

    def add_ir_module(self, module: Any) -> None:
        self.modules.append(module)

    def add_linking_library(self, library: Any) -> None:
        self.callees.append(library)

    def finalize(self) -> None:
        pass

    def get_function(self, name: str) -> Any:
        return self.linked().get_function(name)

    def get_llvm_str(self) -> str:
        return str(_optimize(self.linked()))

    def get_asm_str(self) -> str:
        return str(_target_machine().emit_assembly(_optimize(self.linked())))

    def linked(self) -> Any:
        """One module, in which all but this library's own functions are private."""
        program = binding.parse_assembly(str(self.create_ir_module("program")))
        for library in self._with_callees({}):
            if isinstance(library, _Unoptimized):
                for module in library.modules:
                    program.link_in(binding.parse_assembly(cgutils.normalize_ir_text(str(module))))
            else:  # one of numba's own
                program.link_in(library._get_module_for_linking(), preserve=True)

        own = {function.name for module in self.modules for function in module.functions}
        own -= {f.name for module in self.modules for f in module.functions if f.is_declaration}
        for symbol in (*program.functions, *program.global_variables):
            if not symbol.is_declaration and symbol.name not in own:
                symbol.linkage = "internal"
        return program

    def _with_callees(self, found: dict[Any, None]) -> dict[Any, None]:
        found[self] = None
        for callee in self.callees:
            if isinstance(callee, _Unoptimized) and callee not in found:
                callee._with_callees(found)
            found[callee] = None
        return found


class Frontend(compiler.CompilerBase):  # type: ignore[misc]
    """numba's compiler, stopped before LLVM. Only other compiled code can call the result."""

    def define_pipelines(self) -> list[Any]:
        state = self.state
        state.library = _Unoptimized(state.targetctx.codegen())
        state.targetctx = state.targetctx.subtarget(get_executable=_no_executable)

        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(state)
        pipeline.passes = [each for each in pipeline.passes if each[0] not in _NEEDLESS_PASSES]
        pipeline.finalize()
        return [pipeline]


def _no_executable(*ignored: Any) -> Any:
    """numba needs a distinct built-in, as the key by which callers find a function."""
    return object().__sizeof__


def entry_program(lowered: Any, by_value: int) -> Any:
    """A module whose `ENTRY` is a C function that calls what `Frontend` has lowered.

    It takes the first `by_value` arguments as they are, and then a pointer to the others.
    """
    context = lowered.target_context
    argument_types = lowered.signature.args
    in_memory = types.Tuple(argument_types[by_value:])
    parameters = [context.get_value_type(kind) for kind in argument_types[:by_value]]
    if len(in_memory):
        parameters.append(I8.as_pointer())

    library = _Unoptimized(context.codegen())
    module = library.create_ir_module(ENTRY)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())

    arguments = list(entry.args[:by_value])
    if len(in_memory):
        pointer = builder.bitcast(entry.args[-1], context.get_data_type(in_memory).as_pointer())
        arguments += cgutils.unpack_tuple(
            builder, context.unpack_value(builder, in_memory, pointer)
        )

    status, _ = context.call_internal_no_propagate(
        builder, lowered.fndesc, lowered.signature, arguments
    )
    with builder.if_then(status.is_error, likely=False):
        call(builder, "abort", ir.VoidType())  # a bug; going on would give a wrong result
    builder.ret_void()

    library.add_ir_module(module)
    library.add_linking_library(lowered.library)
    return library.linked()


def object_code(program: Any) -> bytes:
    return bytes(_target_machine().emit_object(_optimize(program)))


def load(code: bytes) -> tuple[int, object]:
    """The address of the code's `ENTRY`, and the object that keeps it in memory."""
    cpu_target.target_context.codegen()  # sets up LLVM, and the helpers that numba's code may call
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(ENTRY), engine


def _optimize(program: Any) -> Any:
    tuning = binding.create_pipeline_tuning_options(speed_level=3)
    tuning.slp_vectorization = False
    passes = binding.create_pass_builder(_target_machine(), tuning)
    passes.getModulePassManager().run(program, passes)
    return program


def _target_machine() -> Any:
    """A new one, since an execution engine owns the one that it is given."""
    triple = binding.get_process_triple()
    return binding.Target.from_triple(triple).create_target_machine(
        cpu=machine.CPU_NAME,
        features=machine.FEATURES,
        opt=3,
        reloc="static" if triple.startswith("x86") else "default",
        codemodel="jitdefault",
        jit=True,
    )
