"""The stages that run the conformance kit. There are three, since kernels compile in them."""

from collections.abc import Iterable, Iterator

from xllm import conformance
from xllm.validation.stage import Finding, Job, checked

_ATTENTION_CHECKS = ("attention", "sampler")
_ENGINE_CHECKS = ("collectives", "model", "graphs")


def ops(job: Job) -> Iterator[Finding]:
    later = _ATTENTION_CHECKS + _ENGINE_CHECKS
    return _run(job, [name for name in conformance.CHECKS if name not in later])


def attention(job: Job) -> Iterator[Finding]:
    return _run(job, _ATTENTION_CHECKS)


def engine(job: Job) -> Iterator[Finding]:
    return _run(job, _ENGINE_CHECKS)


def _run(job: Job, names: Iterable[str]) -> Iterator[Finding]:
    for name in names:
        result = conformance.check(
            job.device,
            name,
            dtype=job.dtype,
            timed=not job.small,
            plugin_options=job.plugin_options,
        )
        if result.status == "fallen back":
            yield Finding(name, status="skipped", detail="the reference serves it")
            continue

        yield checked(name, result.error, passed=result.status == "passed", detail=result.detail)
        if result.speedup:
            yield Finding(f"{name}, speed", result.speedup, "times the reference's")
