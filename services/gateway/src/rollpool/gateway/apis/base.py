"""What every API does. No token is final before its result, so a stream is written whole."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from rollpool.common.errors import RollpoolError, invalid
from rollpool.gateway.apis import errors
from rollpool.gateway.apis.fields import Fields
from rollpool.gateway.chat.answers import ChatChoice, read_choice
from rollpool.gateway.chat.messages import Ask
from rollpool.gateway.chat.prompts import ChatPrompt
from rollpool.gateway.chat.tree import Turn
from rollpool.v1.sampling_pb2 import Sequence

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class ApiAnswer:
    body: bytes  # JSON, or all the server-sent events
    turns: list[Turn]


@dataclass(frozen=True, slots=True)
class Reply:
    """All that an answer is made from."""

    prompt: ChatPrompt
    choices: list[ChatChoice]
    id: str
    created: int

    @property
    def ask(self) -> Ask:
        return self.prompt.ask

    @property
    def output_tokens(self) -> int:
        return sum(len(choice.sequence.token_ids) for choice in self.choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self.choices)


class Api(ABC):
    name: str
    needs_tokenizer = True
    keep_alive = b": keep-alive\n\n"

    def read(self, body: bytes) -> Ask:
        """Each field is honoured, or is refused by name with a RollpoolError."""
        try:
            return self._read(Fields(msgspec.json.decode(body)))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise invalid(f"The body is not valid JSON: {error}") from error
        except RecursionError as error:
            raise invalid("The body is nested too deeply") from error

    def answer(
        self, prompt: ChatPrompt, sequences: Iterable[Sequence], reply_id: str, created_s: float
    ) -> ApiAnswer:
        """The same arguments give the same bytes, so any gateway can answer a retry."""
        choices = [read_choice(prompt, s, f"{reply_id}-{s.index}") for s in sequences]
        reply = Reply(prompt, choices, reply_id, int(created_s))
        if prompt.ask.stream:
            body = b"".join(self._frames(self._events(reply)))
        else:
            body = msgspec.json.encode(self._plain(reply))
        return ApiAnswer(body, [choice.turn for choice in choices])

    def error(self, error: RollpoolError) -> tuple[int, bytes]:
        return errors.status(error), msgspec.json.encode(errors.for_openai(error))

    def error_event(self, error: RollpoolError) -> bytes:
        return frame(errors.for_openai(error))

    @abstractmethod
    def _read(self, body: Fields) -> Ask: ...

    @abstractmethod
    def _plain(self, reply: Reply) -> Json: ...

    @abstractmethod
    def _events(self, reply: Reply) -> Iterable[Json]: ...

    def _frames(self, events: Iterable[Json]) -> Iterable[bytes]:
        yield from map(frame, events)
        yield b"data: [DONE]\n\n"


def frame(event: Json) -> bytes:
    return b"data: " + msgspec.json.encode(event) + b"\n\n"


def named_frame(event: Json) -> bytes:
    return f"event: {event['type']}\n".encode() + frame(event)
