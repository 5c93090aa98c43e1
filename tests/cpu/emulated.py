"""VNNI and AMX on a processor with only AVX2, by emulating their intrinsics as Intel defines them.

Import it before the kernels, in a process of its own, with a kernel cache of its own.
"""

import ctypes
import threading

import numpy as np
from llvmlite import ir

from xllm_cpu import machine

machine.BYTE_DOT = machine.Instruction("emulated.vpdpbusd", words=8)
machine.HAS_AMX = True

from xllm_cpu.jit import amx, dots  # noqa: E402
from xllm_cpu.jit.language import I16, I64, call  # noqa: E402


def _call_or_vpdpbusd(builder, name, result, *operands):
    """The even and the odd bytes are widened to 16 bits, and multiplied apart."""
    if name != machine.BYTE_DOT.intrinsic:
        return call(builder, name, result, *operands)

    total = operands[0]
    unsigned, signed = (dots.as_lanes(builder, each, I16) for each in operands[1:])
    eight = signed.type(8)
    for shift in map(signed.type, (0, 8)):
        x = builder.lshr(builder.shl(unsigned, shift), eight)
        y = builder.ashr(builder.shl(signed, shift), eight)
        total = builder.add(total, call(builder, "llvm.x86.avx2.pmadd.wd", result, x, y))
    return total


def _bytes_at(address, count):
    return np.frombuffer((ctypes.c_uint8 * count).from_address(address), np.uint8)


class Amx:
    """Each thread's eight registers. What would make the processor fault is put in `faults`."""

    def __init__(self):
        self._thread = threading.local()
        self.faults = []
        self.products = 0
        self.is_broken = False
        self._callbacks = {}

    @property
    def registers(self):
        return self._thread.registers

    def ldtilecfg(self, address):
        config = _bytes_at(address, 64)
        row_bytes = config[16:32].view(np.uint16)
        rows = config[48:56]
        assert config[0] == 1
        assert not np.concatenate([config[1:16], config[32:48], config[56:]]).any()
        assert row_bytes.max() <= 64
        assert rows.max() <= 16
        shapes = zip(rows, row_bytes, strict=True)
        self._thread.registers = [np.zeros(shape, np.uint8) for shape in shapes]

    def tilerelease(self):
        del self._thread.registers

    def tilezero(self, register):
        self.registers[register][:] = 0

    def tileloadd64(self, register, address, stride):
        for index, row in enumerate(self.registers[register]):
            row[:] = _bytes_at(address + index * stride, len(row))

    def tilestored64(self, register, address, stride):
        for index, row in enumerate(self.registers[register]):
            _bytes_at(address + index * stride, len(row))[:] = row

    def _dot(self, signs, *registers):
        assert len(set(registers)) == 3
        sums, a, b = (self.registers[each] for each in registers)
        a, b = (
            each.view(np.int8 if sign == "s" else np.uint8)
            .reshape(len(each), -1, 4)
            .astype(np.int32)
            for each, sign in zip((a, b), signs, strict=True)
        )
        sums.view(np.int32)[:] += np.einsum("mki,kni->mn", a, b) + self.is_broken
        self.products += 1

    def _run(self, name, *operands):
        try:
            if name.startswith("tdpb"):
                self._dot(name[4:6], *operands)
            else:
                getattr(self, name)(*operands)
        except Exception as error:
            self.faults.append((name, error))

    def emit(self, builder, name, *operands):
        """A call back into this object, in the place of the instruction."""
        prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(operands))
        callback = self._callbacks.setdefault(name, prototype(lambda *each: self._run(name, *each)))
        address = I64(ctypes.cast(callback, ctypes.c_void_p).value)

        words = [
            builder.ptrtoint(each, I64) if each.type.is_pointer else builder.zext(each, I64)
            for each in operands
        ]
        function = ir.FunctionType(ir.VoidType(), [I64] * len(words))
        builder.call(builder.inttoptr(address, function.as_pointer()), words)


AMX = Amx()
dots.call = _call_or_vpdpbusd
amx._instruction = AMX.emit
amx.is_permitted = lambda: True
