"""The client of an engine in this process."""

from typing import cast

from xllm.client.service import EngineService
from xllm.engine.client import EngineClient, Handle
from xllm.engine.protocol import Answer, Command, Question


class ThreadClient(EngineClient):
    """Hands its messages over as they are. A question is answered on the thread that asks."""

    def __init__(self, service: EngineService) -> None:
        super().__init__()
        self.info = service.info
        self.service = service
        service.report_to(self._receive)

    def _send(self, command: Command) -> None:
        self.service.run(command)

    def _ask(self, question: Question[Answer], handle: Handle[Answer]) -> Answer:
        return cast(Answer, self.service.answer(question, handle.number))

    def _stalled_seconds(self) -> float:
        return self.service.loop.step_seconds

    def _shut_down(self) -> None:
        self.service.close()
