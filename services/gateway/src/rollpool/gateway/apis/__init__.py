"""The APIs that agents speak. Each file turns one into the message form, and back."""

from __future__ import annotations

from rollpool.common.errors import RollpoolError
from rollpool.gateway.apis import (
    chat_completions,
    completions,
    generate,
    messages,
    models,
    responses,
)
from rollpool.gateway.apis.base import Api, ApiAnswer

__all__ = ["ROUTES", "Api", "ApiAnswer", "error_for", "messages", "models"]

ROUTES: dict[str, Api] = {
    "/v1/chat/completions": chat_completions.ChatCompletions(),
    "/v1/completions": completions.Completions(),
    "/v1/responses": responses.Responses(),
    "/v1/messages": messages.Messages(),
    "/inference/v1/generate": generate.Generate(),
}


def error_for(path: str, error: RollpoolError) -> tuple[int, bytes]:
    """The status and body of an error on any path."""
    route = "/v1/messages" if path.startswith("/v1/messages") else "/v1/chat/completions"
    return ROUTES[route].error(error)
