"""Runs a tiny random model of every causal type in Transformers, on the reference backend.

Each must match Transformers in fp32, in small chunks and beside other requests, or be refused.
"""

import argparse
import shutil
import sys
import tempfile
import traceback
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError

from support.causal_types import CAUSAL_TYPES, tiny_config, tiny_model
from support.checkpoints import VOCAB, chosen, judged_logits, make_tokenizer
from xllm import LLM, SamplingParams
from xllm.errors import CheckpointError
from xllm.models.checkpoint import Checkpoint

DOCS = Path(__file__).parents[2] / "docs" / "models.md"
START = "<!-- written by nox -s models -- --write-docs -->\n"
END = "<!-- end of the list -->\n"

NATIVE = "Matches, by its native definition"
THROUGH_TRANSFORMERS = "Matches, through Transformers"
REFUSED = "Refused"
WRONG = "Wrong"

LEAST_MATCHES = 100
TOLERANCE = 1e-3
PROMPT_LENGTHS = (29, 3, 14)  # the first is longer than two windows
ENGINE = {
    "device": "reference",
    "dtype": "float32",
    "max_tokens_per_batch": 13,
    "max_model_len": 64,
    "max_cache_size": 2**23,
}


class Outcome(NamedTuple):
    verdict: str
    detail: str


def mean_error(llm, model):
    """Of the logprobs of prompts and sampled tokens, for the request where it is greatest."""
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(VOCAB, (n,), generator=generator).tolist() for n in PROMPT_LENGTHS]
    prompts[0][5] = 0  # the padding token, which some types leave out when they count positions
    params = SamplingParams(max_tokens=3, seed=0, logprobs=0, prompt_logprobs=0, ignore_eos=True)

    errors = []
    for output in llm.generate(prompts, params):
        [choice] = output.outputs
        tokens = output.prompt_token_ids + choice.token_ids
        judged = judged_logits(model, tokens)[:-1].log_softmax(-1)
        expected = judged.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
        got = torch.tensor(chosen(tokens[1:], output.prompt_logprobs[1:] + choice.logprobs))
        errors.append((got - expected).abs().mean())
    return float(torch.stack(errors).max())


def saved_model(config, folder, model_impl):
    """If Transformers itself cannot build or save it, xllm must refuse it."""
    try:
        model = tiny_model(config)
        model.save_pretrained(folder)
    except (ImportError, StrictDataclassError):
        LLM(folder, model_impl=model_impl, load_format="dummy", **ENGINE).close()
        raise
    return model


def try_type(model_type, folder, model_impl):
    config = tiny_config(model_type)
    settings = config.to_json_string(use_diff=False)
    (folder / "config.json").write_text(settings)
    try:
        checkpoint = Checkpoint(str(folder), "llm", model_impl)  # which needs no weights
        model = saved_model(config, folder, model_impl)
        (folder / "config.json").write_text(settings)  # a text model has saved only its own part
        with LLM(folder, backend="llm", model_impl=model_impl, **ENGINE) as llm:
            error = mean_error(llm, model)
    except CheckpointError as refusal:
        is_by_name = config.model_type in str(refusal)
        return Outcome(REFUSED if is_by_name else WRONG, str(refusal).split("Transformers: ")[-1])

    match = THROUGH_TRANSFORMERS if checkpoint.definition else NATIVE
    return Outcome(match if error < TOLERANCE else WRONG, f"mean logprob error {error:.1e}")


def sweep(model_types, model_impl):
    """The types with each verdict."""
    verdicts = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = Path(scratch, "tokenizer")
        make_tokenizer().save_pretrained(tokenizer)
        for model_type in model_types:
            folder = shutil.copytree(tokenizer, Path(scratch, "model"))
            try:
                outcome = try_type(model_type, folder, model_impl)
            except Exception:
                outcome = Outcome(WRONG, traceback.format_exc(limit=-2))
            shutil.rmtree(folder)
            print(f"{model_type}: {outcome.verdict}: {outcome.detail}", flush=True)
            verdicts[outcome.verdict].append(model_type)
    return verdicts


def write_docs(verdicts):
    rows = [f"| Result | Count | `model_type` in Transformers {transformers.__version__} |"]
    rows.append("|---|---|---|")
    for verdict in (NATIVE, THROUGH_TRANSFORMERS, REFUSED):
        names = ", ".join(f"`{name}`" for name in verdicts[verdict])
        rows.append(f"| {verdict} | {len(verdicts[verdict])} | {names} |")

    before, _, rest = DOCS.read_text().partition(START)
    after = rest.partition(END)[2]
    DOCS.write_text(before + START + "\n" + "\n".join(rows) + "\n\n" + END + after)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="by default all")
    parser.add_argument("--model-impl", default="auto")
    parser.add_argument("--write-docs", action="store_true", help="list them in docs/models.md")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    verdicts = sweep(arguments.types or CAUSAL_TYPES, arguments.model_impl)
    matches = len(verdicts[NATIVE]) + len(verdicts[THROUGH_TRANSFORMERS])
    print(f"{matches} match, {len(verdicts[REFUSED])} refused, {len(verdicts[WRONG])} wrong")
    if arguments.write_docs:
        write_docs(verdicts)
    if verdicts[WRONG]:
        sys.exit(f"wrong: {' '.join(verdicts[WRONG])}")
    if not arguments.types and matches < LEAST_MATCHES:
        sys.exit(f"fewer than {LEAST_MATCHES} types match")


if __name__ == "__main__":
    main()
