"""The requests of a benchmark."""

import base64
import io
import random
from pydoc_data.topics import topics
from typing import Any

from attrs import frozen

from xllm.checks import integer
from xllm.config import setting

Prompt = str | list[dict[str, Any]]
"""Text to complete, or a conversation."""


@frozen(kw_only=True)
class Workload:
    """The settings from which a run's prompts are made."""

    requests: int | None = setting(
        None, integer(1), "requests in a run (default: twice the clients, at least 4)"
    )
    prompt_words: int = setting(64, integer(1), "words in each prompt, of about a token each")
    shared_words: int = setting(0, integer(0), "words of a prefix that all prompts share")
    images: int = setting(0, integer(0), "images in each prompt, which is then sent as a chat")
    image_size: int = setting(512, integer(16, 8000), "width and height of an image, in pixels")
    output_tokens: int = setting(64, integer(1), "tokens to generate for each request")
    seed: int | None = setting(
        None, integer(0), "random seed of the prompts (default: new ones, which nothing has cached)"
    )

    def prompts(self, clients: int) -> list[Prompt]:
        """English words from Python's own manual, so that any tokenizer finds them ordinary."""
        words = [word for name in sorted(topics) for word in topics[name].split() if word.isalpha()]
        rng = random.Random(None if self.seed is None else f"{self.seed}/{clients}")

        shared = rng.choices(words, k=self.shared_words)
        count = self.requests or max(2 * clients, 4)
        texts = [" ".join(shared + rng.choices(words, k=self.prompt_words)) for _ in range(count)]
        return [self._chat(text, rng) if self.images else text for text in texts]

    def _chat(self, text: str, rng: random.Random) -> list[dict[str, Any]]:
        parts: list[dict[str, Any]] = [
            {"type": "image_url", "image_url": {"url": self._image_url(rng)}}
            for _ in range(self.images)
        ]
        parts.append({"type": "text", "text": text})
        return [{"role": "user", "content": parts}]

    def _image_url(self, rng: random.Random) -> str:
        """Blurred noise, which is different every time and small as a JPEG."""
        from PIL import Image

        noise = Image.frombytes("RGB", (8, 8), rng.randbytes(8 * 8 * 3))
        file = io.BytesIO()
        noise.resize((self.image_size, self.image_size)).save(file, "JPEG")
        return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
