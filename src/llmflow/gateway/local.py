"""Sends a request down the ordinary path from inside the gateway, in the name of a key."""

from collections.abc import Callable
from functools import partial

from llmflow.apis.api import Api
from llmflow.apis.registry import error_body
from llmflow.gateway.intake import take_in
from llmflow.gateway.request import Services
from llmflow.http.local import LocalExchange
from llmflow.http.reader import RequestHead


class InternalRequest:
    """The key is named by its id, and is checked as if its secret had been presented.

    The caller must have made sure that whoever asks may spend with that key. After `run`, `exchange` has the
    `status`, the `answer`, the gateway's own `error` if there was one, and the record as its `subject`.
    """

    def __init__(
        self,
        gateway: Services,
        api: Api,
        key_id: str,
        body: bytes,
        request_id: bytes,
        headers: dict[bytes, bytes] | None = None,
    ) -> None:
        head = RequestHead("POST", api.path, headers=headers or {}, credential=key_id)
        errors = partial(error_body, string_codes=gateway.config.settings().error_codes == "string")
        self.exchange = LocalExchange(head, body, request_id, gateway.accounts, gateway.clock, errors)
        self._gateway = gateway
        self._api = api

    async def run(self, *, background: bool = False, on_send: Callable[[], object] | None = None) -> None:
        """Return when the request has ended, however it did. `InferenceRequest` explains the arguments."""
        await self.exchange.run(take_in(self._gateway, self._api, self.exchange, background, on_send))
