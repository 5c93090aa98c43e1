"""What a worker does for a speech model alone: encode audio, and choose when to give a time."""

from collections.abc import Generator

import numpy as np
import torch
from attrs import frozen
from numpy.typing import NDArray
from torch import Tensor

from xllm.backend import SampleBatch, Sampled, Sampler
from xllm.config import EngineConfig
from xllm.engine.cache.cross import writing_layout
from xllm.engine.messages import CrossPages
from xllm.errors import ConfigError
from xllm.models.whisper import WhisperEncoder
from xllm.worker.encoder_runner import run_pieces
from xllm.worker.graph_runner import GraphRunner
from xllm.worker.stream import CheckedStream


def check_speech_settings(config: EngineConfig) -> None:
    algorithm = config.speculative_algorithm
    asked = {
        "tp_size": config.tp_size > 1,
        "draft_model": config.draft_model,
        "enable_lora": config.enable_lora,
        f"speculative_algorithm {algorithm}": algorithm not in ("auto", "lookup"),
    }
    for setting, is_asked in asked.items():
        if is_asked:
            raise ConfigError(f"{setting} is not supported for a speech model")


@frozen
class AudioEncoder:
    """Fills pages of the decoder's cross-attention, in pieces for the stepping thread."""

    encoder: WhisperEncoder
    decoder: GraphRunner

    def encode(
        self, frames: NDArray[np.float32], target: CrossPages
    ) -> Generator[None, None, None]:
        return run_pieces(self.decoder.stream, self._pieces(frames, target))

    def _pieces(
        self, frames: NDArray[np.float32], target: CrossPages
    ) -> Generator[Tensor, None, None]:
        decoder = self.decoder
        on_host = torch.from_numpy(frames).to(self.encoder.positions.dtype)
        hidden = yield from self.encoder.encode(decoder.stream.to_device(on_host, decoder.device))

        attention = decoder.attentions[-1]
        layout = writing_layout(target, decoder.limits.page_size)
        projections = self.encoder.keys_and_values
        for layer, project in enumerate(projections):
            k, v = project(hidden).chunk(2, dim=-1)
            plan = attention.plan(layout, None)  # a step since the last piece may have replaced it
            index = layer - len(projections)
            cache = decoder.caches[index]
            unused, decoder.caches[index] = attention.attend(layer, k, k, v, cache, plan)
            yield unused


@frozen
class TimestampSampler:
    """A `Sampler` that takes a timestamp where all of them together are likelier than any text.

    That is Whisper's rule. It applies to the rows whose masks allow a timestamp.
    """

    sampler: Sampler
    timestamps: range
    stream: CheckedStream

    def __call__(self, logits: Tensor, batch: SampleBatch) -> Sampled:
        first = self.timestamps.start
        if not batch.masks[:, first // 32 :].any():
            return self.sampler(logits, batch)

        masks = batch.masks[batch.mask_rows].view(np.uint8)
        is_allowed = np.unpackbits(masks, axis=1, count=logits.shape[1], bitorder="little")
        is_allowed[batch.mask_rows < 0] = 0
        is_ruled_out = self.stream.to_device(torch.from_numpy(is_allowed == 0), logits.device)

        allowed = logits.float().masked_fill(is_ruled_out, -torch.inf)
        is_due = allowed[:, first:].logsumexp(1) > allowed[:, :first].amax(1)
        text = logits[:, :first].masked_fill(is_due[:, None], -torch.inf)
        return self.sampler(torch.cat([text, logits[:, first:]], dim=1), batch)
