"""Synthetic speech, audio files, and a tiny Whisper with Transformers as its judge."""

import io
import subprocess

import av
import numpy as np
import torch
from transformers import (
    GenerationConfig,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
)
from transformers.generation import WhisperTimeStampLogitsProcessor

from support.checkpoints import VOCAB, make_tokenizer, randomize
from xllm import LLM, SamplingParams

REAL_WHISPER = "openai/whisper-tiny"
RATE = 16_000

# The tiny model hears 3 seconds at once, and knows English, Chinese and German.
END, START, ENGLISH = VOCAB, VOCAB + 1, VOCAB + 2
TRANSCRIBE, NO_TIMESTAMPS, FIRST_TIME = VOCAB + 6, VOCAB + 10, VOCAB + 11
CONTEXT = 40
_ROWS = 150
_SUPPRESSED = [0, 1, 2]


def speak(text, voice="en-us"):
    """A WAV file at 22,050 Hz."""
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", "150", text]
    return subprocess.run(command, capture_output=True, check=True).stdout


def chirps(seconds, seed=0):
    """Samples that differ with the seed, and change in pitch and loudness."""
    time = np.arange(int(seconds * RATE)) / RATE
    pitch, rhythm = np.random.default_rng(seed).uniform((500, 8), (9000, 14))
    return (0.3 * np.sin(pitch * time * (1 + time)) * np.sin(rhythm * time) ** 4).astype(np.float32)


def audio_file(samples, container="wav", codec="pcm_s16le", rate=RATE, layout="mono"):
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        stream.bit_rate = 64_000
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate = RATE
        output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def write_whisper(folder):
    config = WhisperConfig(
        vocab_size=FIRST_TIME + _ROWS + 1,
        d_model=64,
        encoder_layers=2,
        decoder_layers=2,
        encoder_attention_heads=4,
        decoder_attention_heads=2,
        encoder_ffn_dim=72,
        decoder_ffn_dim=88,
        max_source_positions=_ROWS,
        max_target_positions=CONTEXT,
        decoder_start_token_id=START,
        bos_token_id=END,
        eos_token_id=END,
        pad_token_id=END,
    )
    model = randomize(WhisperForConditionalGeneration(config))
    model.generation_config = GenerationConfig(
        eos_token_id=END,
        no_timestamps_token_id=NO_TIMESTAMPS,
        max_initial_timestamp_index=50,
        is_multilingual=True,
        suppress_tokens=_SUPPRESSED,
        begin_suppress_tokens=[END],
    )
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def run_window(llm, samples, *, timestamps=False, **params):
    """The engine's own output for one window, in English."""
    prompts = llm.input_processor.speech
    params = SamplingParams(temperature=0, logprobs=0, **params)
    options = {"language": "en", "task": "transcribe", "timestamps": timestamps}
    state = prompts.transcript_request(prompts.audio(samples), [START], params, **options)
    list(llm.batch([state]))
    return state.output.outputs[0]


@torch.no_grad()
def judged(folder, samples, tokens, *, timestamps=False):
    """In the place of each token: the one that Transformers would choose, and its logprobs."""
    model = WhisperForConditionalGeneration.from_pretrained(folder)
    features = WhisperFeatureExtractor(chunk_length=3)(samples, sampling_rate=RATE)
    prompt = [START, ENGLISH, TRANSCRIBE] + ([] if timestamps else [NO_TIMESTAMPS])
    ids = torch.tensor([prompt + tokens[:-1]])
    logits = model(torch.tensor(np.array(features.input_features)), decoder_input_ids=ids).logits
    logits = logits[0, len(prompt) - 1 :]

    scores = logits.clone()
    scores[:, _SUPPRESSED] = -torch.inf
    scores[0, END] = -torch.inf
    scores[:, START : FIRST_TIME if timestamps else None] = -torch.inf
    if timestamps:
        rules = WhisperTimeStampLogitsProcessor(model.generation_config, len(prompt))
        for index in range(len(tokens)):
            scores[index] = rules(ids[:, : len(prompt) + index], scores[index, None])
    return scores.argmax(1).tolist(), logits.log_softmax(1)


def assert_hears_as_transformers(device, folder, dtype, tolerance, **settings):
    write_whisper(folder)
    with LLM(folder, device=device, dtype=dtype, max_cache_size=2**22, **settings) as llm:
        output = run_window(llm, chirps(2), max_tokens=5)
        timed = run_window(llm, chirps(2), max_tokens=3, timestamps=True)
        assert not llm.backend.failed_checks

    _, logprobs = judged(folder, chirps(2), output.token_ids)
    for token, entry, expected in zip(output.token_ids, output.logprobs, logprobs, strict=True):
        assert abs(entry[token].logprob - expected[token]) < tolerance
    assert timed.token_ids[0] >= FIRST_TIME
