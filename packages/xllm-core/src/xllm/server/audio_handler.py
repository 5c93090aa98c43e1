"""One request to transcribe, which comes as a form and runs in rounds."""

from typing import Any, cast

from xllm.server import bodies
from xllm.server.handler import GenerationHandler
from xllm.server.protocols.audio import TranscriptReply
from xllm.server.protocols.base import Body, Reply


class TranscriptionHandler(GenerationHandler):
    """Answers a request to one of the `/v1/audio` routes."""

    async def _read(self) -> Any:
        return await bodies.read_form(self._request, self._reservation)

    async def _parse(self, document: Any) -> Body:
        return bodies.validate(self._kind, document)

    async def _generate(self, reply: Reply) -> None:
        reply = cast(TranscriptReply, reply)
        while reply.states:
            await super()._generate(reply)
            self._last_token_times.clear()  # the next round's requests get the same indices
            await self._run_in(self._service.threads, reply.next_round)
            if self._writer.streaming:
                await self._writer.send_events(reply.frames(reply.new_text()))

    async def _send_ending(self, reply: Reply) -> None:
        if self._writer.streaming:
            await super()._send_ending(reply)
            return
        build = cast(TranscriptReply, reply).response
        response = await self._run_in(self._service.threads, build, self._id_headers())
        await self._writer.send_response(response)
