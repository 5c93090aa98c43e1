"""The requests of a benchmark."""

import random
from pydoc_data.topics import topics

from attrs import frozen

from xllm.checks import integer
from xllm.config import setting


@frozen(kw_only=True)
class Workload:
    requests: int | None = setting(None, integer(1), "requests in a run (default: twice the clients, at least 4)")
    prompt_words: int = setting(64, integer(1), "words in each prompt, of about a token each")
    shared_words: int = setting(0, integer(0), "words before those, the same in every prompt")
    output_tokens: int = setting(64, integer(1), "tokens to generate for each request")
    seed: int | None = setting(None, integer(0), "picks the prompts (default: new ones, which no server has cached)")

    def prompts(self, clients: int) -> list[str]:
        """English words from Python's own manual, so that any tokenizer finds them ordinary."""
        words = [word for name in sorted(topics) for word in topics[name].split() if word.isalpha()]
        rng = random.Random(None if self.seed is None else f"{self.seed}/{clients}")
        shared = rng.choices(words, k=self.shared_words)
        count = self.requests or max(2 * clients, 4)
        return [" ".join(shared + rng.choices(words, k=self.prompt_words)) for _ in range(count)]
