"""The calls that inspect and steer an engine. Each is bounded and fails with the engine's words."""

from __future__ import annotations

import ssl
from dataclasses import dataclass, field
from typing import Any

import httpx

from rollpool.agent.vllm.answers import error_text
from rollpool.agent.vllm.profile import Profile, read_profile
from rollpool.agent.vllm.readings import read_kv_tokens
from rollpool.common.credentials import Credentials
from rollpool.common.errors import invalid

PROBE_TIMEOUT_S = 10.0
# vLLM lists the installed packages on its first /server_info.
INFO_TIMEOUT_S = 120.0
# Reading a few hundred gigabytes from a shared file system.
LOAD_TIMEOUT_S = 1800.0
STEER_TIMEOUT_S = 300.0


class EngineError(Exception):
    """A control call failed."""


class EngineSilent(EngineError):
    """It got no answer."""


class EngineGone(EngineSilent):
    """Nothing listens at the engine's address."""


@dataclass(frozen=True)
class EngineAccess:
    """What the agent shows to its engines, and which certificates of theirs it trusts."""

    tls: ssl.SSLContext
    headers: dict[str, str] = field(repr=False)

    @classmethod
    def of(cls, urls: list[str], credentials: Credentials, api_key: str) -> EngineAccess:
        """The agent's own token is for Rollpool's services, and never goes to an engine."""
        if not (api_key.isascii() and api_key.isprintable()):
            raise invalid("--engine-api-key must be printable ASCII, on one line")
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if any(url.lower().startswith("https:") for url in urls):
            tls.load_default_certs()
            if credentials.tls_ca:
                tls.load_verify_locations(credentials.tls_ca)
            if credentials.tls_cert:
                tls.load_cert_chain(credentials.tls_cert, credentials.tls_key)
        return cls(tls, {"Authorization": f"Bearer {api_key}"} if api_key and urls else {})


def open_client(access: EngineAccess) -> httpx.AsyncClient:
    # Calls are rare, and a new connection is never one that the engine has closed meanwhile.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.AsyncClient(
        limits=limits, trust_env=False, verify=access.tls, headers=access.headers
    )


class Control:
    def __init__(self, client: httpx.AsyncClient, url: str) -> None:
        self._client = client
        self.url = url.rstrip("/")

    async def profile(self) -> Profile:
        models = await self._models()
        info = await self._send("GET", "/server_info?config_format=json", INFO_TIMEOUT_S)
        if info.is_server_error:
            raise EngineError(
                f"/server_info failed ({error_text(info.content)}); vLLM needs pip in its "
                "environment, or uv on its PATH, to answer it"
            )
        generates = await self._has("/inference/v1/generate")
        loads_adapters = await self._has("/v1/load_lora_adapter")
        try:
            profile = read_profile(
                next(model for model in models if not model.get("parent")),
                None if info.status_code == httpx.codes.NOT_FOUND else info.json(),
                generates=generates,
                loads_adapters=loads_adapters,
            )
        except (LookupError, TypeError, ValueError, AttributeError, StopIteration) as error:
            raise EngineError(f"the server does not answer as vLLM does: {error!r}") from None
        profile.facts.kv_tokens = read_kv_tokens((await self._send("GET", "/metrics")).content)
        return profile

    async def adapters(self) -> list[str]:
        return [model["id"] for model in await self._models() if model.get("parent")]

    async def label(self) -> str:
        return str(await self._read("/weight_info", "weight_version"))

    async def is_sleeping(self) -> bool:
        return bool(await self._read("/is_sleeping", "is_sleeping"))

    async def set_label(self, label: str) -> None:
        await self._post("/update_weight_version", {"new_version": label})

    async def pause(self) -> None:
        await self._post("/pause?mode=wait")

    async def resume(self) -> None:
        await self._post("/resume")

    async def sleep(self) -> None:
        await self._post("/sleep?level=1")

    async def wake(self) -> None:
        await self._post("/wake_up")

    async def reload_weights(self, path: str | None) -> None:
        """With no path the engine reads again what it last loaded."""
        body = {"method": "reload_weights", "kwargs": {"weights_path": path} if path else {}}
        await self._post("/collective_rpc", body, LOAD_TIMEOUT_S)

    async def checksums(self) -> dict[str, str]:
        response = await self._post("/weight_checker", {"action": "checksum"}, LOAD_TIMEOUT_S)
        return dict(_field(response, "checksums"))

    async def zero_weights(self) -> None:
        await self._post("/weight_checker", {"action": "reset"})

    async def load_adapter(self, name: str, path: str, *, fused_experts: bool = False) -> None:
        body = {"lora_name": name, "lora_path": path, "is_3d_lora_weight": fused_experts}
        try:
            await self._post("/v1/load_lora_adapter", body, LOAD_TIMEOUT_S)
        except EngineError:
            # The name is the content's digest, so one that an earlier try left there is right.
            if name not in await self.adapters():
                raise

    async def unload_adapter(self, name: str) -> None:
        await self._post("/v1/unload_lora_adapter", {"lora_name": name})

    async def _models(self) -> list[dict[str, Any]]:
        models = await self._read("/v1/models", "data")
        if isinstance(models, list) and all(isinstance(m, dict) and "id" in m for m in models):
            return models
        raise EngineError("/v1/models does not answer as vLLM does")

    async def _has(self, route: str) -> bool:
        """A route that takes only POST answers a GET with 405."""
        return (await self._send("GET", route)).status_code != httpx.codes.NOT_FOUND

    async def _read(self, route: str, key: str) -> Any:
        return _field(_checked(await self._send("GET", route)), key)

    async def _post(
        self, route: str, body: object = None, timeout_s: float = STEER_TIMEOUT_S
    ) -> httpx.Response:
        return _checked(await self._send("POST", route, timeout_s, body))

    async def _send(
        self, method: str, route: str, timeout_s: float = PROBE_TIMEOUT_S, body: object = None
    ) -> httpx.Response:
        try:
            return await self._client.request(
                method, self.url + route, json=body, timeout=timeout_s
            )
        except httpx.ConnectError as error:
            if _is_from_tls(error):
                raise EngineError(f"TLS to the engine failed; see --tls-ca: {error}") from None
            raise EngineGone("the engine takes no connections") from None
        except httpx.HTTPError as error:
            raise EngineSilent(f"no answer to {route} ({type(error).__name__})") from None


def _is_from_tls(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    return error is not None


def _field(response: httpx.Response, key: str) -> Any:
    try:
        return response.json()[key]
    except (ValueError, LookupError, TypeError):
        raise EngineError(f"{response.request.url.path} does not answer as vLLM does") from None


def _checked(response: httpx.Response) -> httpx.Response:
    if response.status_code == httpx.codes.UNAUTHORIZED:
        raise EngineError("the engine wants its API key: give it to the agent as --engine-api-key")
    if not response.is_success:
        route = response.request.url.path
        raise EngineError(f"{route} gave {response.status_code}: {error_text(response.content)}")
    return response
