"""The tokens that steer Whisper, and the audio that it reads at once."""

from collections.abc import Mapping
from typing import Any

from attrs import frozen

SAMPLE_RATE = 16_000
SAMPLES_PER_ROW = 320
"""Of the encoder's output. A timestamp counts these rows."""

_TIMESTAMPS = 1501
_LEAST_MULTILINGUAL_VOCABULARY = 51_865


@frozen(kw_only=True)
class SpeechTokens:
    """Whisper's special tokens. They follow the text's, in the order of these attributes."""

    end: int
    start: int
    languages: range
    translate: int
    transcribe: int
    previous: int
    """Introduces the text that came before the audio."""
    no_speech: int
    no_timestamps: int
    timestamps: range

    vocab_size: int
    is_multilingual: bool
    suppressed: frozenset[int]
    """Text tokens that are never sampled, such as those of sound effects."""
    suppressed_at_start: frozenset[int]
    latest_first_timestamp: int
    """As an index into `timestamps`."""

    @classmethod
    def of(cls, config: Any, generation: Mapping[str, Any]) -> "SpeechTokens":
        """From the config and `generation_config.json`, of which old fine-tunes have little."""

        def listed(name: str) -> frozenset[int]:
            return frozenset(generation.get(name, getattr(config, name, None)) or ())

        start = config.decoder_start_token_id
        no_timestamps = generation.get("no_timestamps_token_id")
        no_timestamps = no_timestamps or config.vocab_size - _TIMESTAMPS - 1
        has_room_for_languages = config.vocab_size >= _LEAST_MULTILINGUAL_VOCABULARY
        return cls(
            end=start - 1,
            start=start,
            languages=range(start + 1, no_timestamps - 5),
            translate=no_timestamps - 5,
            transcribe=no_timestamps - 4,
            previous=no_timestamps - 2,
            no_speech=no_timestamps - 1,
            no_timestamps=no_timestamps,
            timestamps=range(no_timestamps + 1, config.vocab_size)[:_TIMESTAMPS],
            vocab_size=config.vocab_size,
            is_multilingual=generation.get("is_multilingual", has_room_for_languages),
            suppressed=listed("suppress_tokens"),
            suppressed_at_start=listed("begin_suppress_tokens"),
            latest_first_timestamp=generation.get("max_initial_timestamp_index", 50),
        )
