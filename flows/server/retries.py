"""Trying a request again when the database was busy.

A transaction that reads before it writes, as creating a run does, fails at once on SQLite if another has written
meanwhile. Prefect rolls it back and answers 503. Its own client then tries again, but its UI does not.
"""

import asyncio
import logging
import random
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SECONDS_OF_TRYING, _FIRST_WAIT, _LONGEST_WAIT = 45, 0.05, 2.0


class Retrying:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        request: list[Message] = []
        deadline, wait = time.monotonic() + _SECONDS_OF_TRYING, _FIRST_WAIT
        while not await self._answered(dict(scope), request, receive, send, time.monotonic() > deadline):
            await asyncio.sleep(random.uniform(0, wait := min(2 * wait, _LONGEST_WAIT)))

    async def _answered(
        self, scope: Scope, request: list[Message], receive: Receive, send: Send, last: bool
    ) -> bool:
        """`request` holds the messages that have been received so far."""
        earlier, busy = list(request), False

        async def replay() -> Message:
            if earlier:
                return earlier.pop(0)
            request.append(message := await receive())
            return message

        async def forward(message: Message) -> None:
            nonlocal busy
            if message.get("status") == 503:
                busy = not last
                if last:
                    logging.getLogger("uvicorn.error").error("The database stayed busy for %s.", scope["path"])
            if not busy:
                await send(message)

        try:
            await self.app(scope, replay, forward)
        except Exception:
            # Starlette raises an error again once it has answered it.
            if not busy:
                raise
        return not busy
