"""From a window of audio to the requests that the engine runs on it."""

import uuid
from importlib.util import find_spec
from typing import Literal

import numpy as np
from attrs import evolve

from xllm.checkpoint.speech import SAMPLE_RATE, SAMPLES_PER_ROW, SpeechTokens
from xllm.engine.admission import Admission
from xllm.engine.messages import AudioWindow
from xllm.errors import ConfigError, RequestError
from xllm.frontend.output_processor import RequestState
from xllm.frontend.speech.audio import Samples
from xllm.frontend.text.reply import Markup
from xllm.frontend.text.tokenizer import Tokenizer
from xllm.models.checkpoint import Checkpoint
from xllm.params import SamplingParams

Task = Literal["transcribe", "translate"]

_FORCING_BIAS = 100


def check_audio_extra() -> None:
    if not find_spec("av"):
        raise ConfigError("a speech model needs PyAV: pip install 'xllm-core[audio]'")


class SpeechPrompts:
    """Makes the requests of one speech model. Thread-safe."""

    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Tokenizer, admission: Admission, most_windows: int
    ) -> None:
        from transformers import WhisperFeatureExtractor
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        assert checkpoint.speech
        config = checkpoint.config
        self.tokens: SpeechTokens = checkpoint.speech
        self.tokenizer = tokenizer
        self.most_windows = most_windows
        """That the engine runs as one batch."""
        self.window_samples: int = config.max_source_positions * SAMPLES_PER_ROW
        self._admission = admission
        self._log_mel = WhisperFeatureExtractor(
            config.num_mel_bins, chunk_length=self.window_samples // SAMPLE_RATE
        )

        known = self.tokens.languages if self.tokens.is_multilingual else self.tokens.languages[:1]
        self.language_tokens: dict[str, int] = dict(zip(LANGUAGES, known, strict=False))
        """By code. English is the first."""
        self.language_names: dict[str, str] = LANGUAGES

    def language_code(self, language: str) -> str:
        """Of a language that is given as `de`, `de-CH` or `German`."""
        codes = {name: code for code, name in self.language_names.items()}
        given = language.strip().lower()
        code = codes.get(given) or given.replace("_", "-").partition("-")[0]
        if code not in self.language_tokens:
            known = ", ".join(sorted(self.language_tokens))
            raise RequestError("language", f"must be one of this model's: {known}")
        return code

    def opening(self, previous_text: list[int]) -> list[int]:
        """How every prompt starts. The text takes at most half of the context, as in training."""
        room = self._admission.max_length // 2 - 1
        kept = previous_text[max(len(previous_text) - room, 0) :]
        return [self.tokens.previous, *kept, self.tokens.start] if kept else [self.tokens.start]

    def audio(self, samples: Samples) -> AudioWindow:
        features = self._log_mel(samples, sampling_rate=SAMPLE_RATE, return_tensors="np")
        return AudioWindow(uuid.uuid4().bytes, np.ascontiguousarray(features.input_features[0].T))

    def language_request(self, audio: AudioWindow, params: SamplingParams) -> RequestState:
        """Its one token is that of the likeliest language."""
        languages = list(self.language_tokens.values())
        audio = audio._replace(is_needed_again=True)
        return self._request(audio, [self.tokens.start], _choosing(languages, params))

    def no_speech_request(
        self, audio: AudioWindow, opening: list[int], params: SamplingParams
    ) -> RequestState:
        """Its one logprob is that of the window having no speech."""
        return self._request(audio, opening, _choosing([self.tokens.no_speech], params))

    def transcript_request(
        self,
        audio: AudioWindow,
        opening: list[int],
        params: SamplingParams,
        *,
        language: str,
        task: Task,
        timestamps: bool,
    ) -> RequestState:
        tokens = self.tokens
        prompt = list(opening)
        if tokens.is_multilingual:
            task_token = tokens.translate if task == "translate" else tokens.transcribe
            prompt += [self.language_tokens[language], task_token]
        if not timestamps:
            prompt.append(tokens.no_timestamps)
        audio = audio._replace(rules="timestamps" if timestamps else "text")
        return self._request(audio, prompt, params)

    def _request(
        self, audio: AudioWindow, prompt: list[int], params: SamplingParams
    ) -> RequestState:
        request = evolve(self._admission.admit(prompt, params), audio=audio)
        return RequestState(request, self.tokenizer, None, Markup())


def _choosing(tokens: list[int], params: SamplingParams) -> SamplingParams:
    """For one token, the likeliest of these."""
    biases = dict.fromkeys(tokens, _FORCING_BIAS)
    return evolve(params, max_tokens=1, temperature=0, logit_bias=biases)
