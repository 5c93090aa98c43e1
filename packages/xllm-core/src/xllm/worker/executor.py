"""The executor that runs commands in this process."""

from collections.abc import Callable

from xllm.engine.commands import Build, Command, Draft, Forward, InstallAdapter, Results, Sample
from xllm.worker.adapters import AdapterLoader
from xllm.worker.draft_loop import DraftLoop
from xllm.worker.runner import Runner


class LocalExecutor:
    """An `Executor` over one model's runner."""

    def __init__(
        self,
        runner: Runner,
        build_next: Callable[[], None] = lambda: None,
        adapter_loader: AdapterLoader | None = None,
    ) -> None:
        self.runner = runner
        self._build_next = build_next
        self._adapter_loader = adapter_loader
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
            case InstallAdapter(slot, path) if self._adapter_loader:
                self._adapter_loader.load(slot, path)

    def collect(self) -> Results:
        draft_loop = self._draft_loop
        if draft_loop is None:
            return self.runner.collect()
        self._draft_loop = None
        return Results(drafts=draft_loop.collect())
