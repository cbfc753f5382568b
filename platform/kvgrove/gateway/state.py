"""The server's phase: loading, warming, serving or draining."""

import time
from typing import NamedTuple

from kvgrove.cluster.fleet import Fleet
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.prompts.renderer import Renderer


class LoadedModel(NamedTuple):
    fleet: Fleet
    renderer: Renderer


class ServerState:
    """The phase that the server is in, and the model once it has loaded.

    Probes and admin routes answer during the minutes that loading takes. Until it ends, `model`
    and `fleet` raise the `Refusal` that a client should get.
    """

    def __init__(self) -> None:
        self.started_at = int(time.time())
        self._model: LoadedModel | None = None
        self._is_warm = False
        self._is_draining = False

    def begin_warming(self, model: LoadedModel) -> None:
        self._model = model

    def begin_serving(self) -> None:
        self._is_warm = True

    def begin_drain(self) -> None:
        """Take no new requests. Those that are open carry on."""
        self._is_draining = True

    @property
    def is_loaded(self) -> bool:
        return self._model is not None

    @property
    def is_draining(self) -> bool:
        return self._is_draining

    @property
    def model(self) -> LoadedModel:
        if self._model is None:
            raise Refusal(Cause.LOADING, "The model is still loading. Try again shortly.")
        return self._model

    @property
    def fleet(self) -> Fleet:
        return self.model.fleet

    def check_loaded(self) -> None:
        _ = self.model

    def check_serving(self) -> None:
        if self._is_draining:
            raise Refusal(Cause.DRAINING, "The server is shutting down and takes no new requests.")
        self.check_loaded()
        if not self._is_warm:
            raise Refusal(Cause.LOADING, "The cache is being warmed. Try again shortly.")
