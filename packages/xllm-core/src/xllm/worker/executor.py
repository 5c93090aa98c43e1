"""The executor that runs commands in this process."""

from collections.abc import Callable

from xllm.engine.commands import Build, Command, Draft, Forward, Results, Sample
from xllm.worker.draft_loop import DraftLoop
from xllm.worker.runner import Runner


class LocalExecutor:
    """An `Executor` over one model's runner."""

    def __init__(self, runner: Runner, build_next: Callable[[], None] = lambda: None) -> None:
        self.runner = runner
        self._build_next = build_next
        self._draft_loop: DraftLoop | None = None

    def submit(self, command: Command) -> None:
        match command:
            case Forward(step):
                self.runner.forward(step)
            case Sample(samplings, pooled_rows):
                self.runner.sample(samplings, pooled_rows)
            case Draft():
                self._draft_loop = DraftLoop(self.runner, command)
                self._draft_loop.run()
            case Build():
                self._build_next()

    def collect(self) -> Results:
        draft_loop = self._draft_loop
        if draft_loop is None:
            return self.runner.collect()
        self._draft_loop = None
        return Results(drafts=draft_loop.collect())
