"""One store of responses for all replicas: the next turn may go to any of them."""

import logging
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from ..api.openai.responses.store import MemoryStore, Owner, Stored
from ..errors import EngineError

log = logging.getLogger(__name__)


class Responses(MemoryStore):
    """The deployment, which takes its name from this class."""


class SharedStore:
    """A replica's side of it."""

    def __init__(self, responses: DeploymentHandle[Any]) -> None:
        self._responses = responses

    async def get(self, owner: Owner, response_id: str) -> Stored | None:
        stored: Stored | None = await self._call("get", owner, response_id)
        return stored

    async def put(self, owner: Owner, response_id: str, stored: Stored) -> None:
        try:
            await self._call("put", owner, response_id, stored)
        except EngineError:  # the answer is still good
            log.warning("A response could not be stored.")

    async def delete(self, owner: Owner, response_id: str) -> bool:
        return bool(await self._call("delete", owner, response_id))

    async def _call(self, method: str, *arguments: object) -> Any:
        try:
            return await getattr(self._responses, method).remote(*arguments)
        except (RayError, RayServeException):
            raise EngineError("The store of responses is restarting; retry shortly.") from None
