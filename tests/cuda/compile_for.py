"""Compile every variant that the backend can launch: `compile_for.py 90 bfloat16 [KERNEL]`.

The first argument is the compute capability. It needs no GPU, and must run without
TRITON_INTERPRET. It prints a JSON line for each variant.
"""

import json
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from compiling import WARP_SIZE, compile_variant, main_loop, recorded_variants, resources
from launches import launch_all


def facts_of(variant):
    function = variant.source.fn
    constants = {function.arg_names[i]: value for (i,), value in variant.source.constants.items()}
    compiled = compile_variant(variant)
    facts = {
        "kernel": function.__name__,
        "constants": constants,
        "tensor_cores": "mma" in compiled.asm["ptx"],
        **resources(compiled),
    }
    has_one_loop = facts["tensor_cores"] and variant.target.arch < 100  # Blackwell's is peeled
    if facts["kernel"] == "_matmul" and has_one_loop and constants["BLOCK_ROWS"] == 16:
        threads = WARP_SIZE * variant.options["num_warps"]
        weights_per_thread = constants["BLOCK_OUTPUTS"] * constants["STEP"] / threads
        facts["instructions_per_weight"] = round(len(main_loop(compiled)) / weights_per_thread, 1)
    return facts


def main(architecture, dtype, only=None):
    with recorded_variants(int(architecture)) as variants:
        launch_all(int(architecture), dtype)
    for variant in variants.values():
        if only in (None, variant.source.fn.__name__):
            print(json.dumps(facts_of(variant)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
