"""Gets a turn's response from the model, or else the context reset that must come first."""

from dataclasses import dataclass, replace

from harness.context.builder import ContextBuilder
from harness.context.context import Context
from harness.coordinator.interfaces import Clock, Observer
from harness.coordinator.meter import CostMeter
from harness.coordinator.resets import ContextResetter
from harness.llm.adapter import Delta, ModelAdapter, ModelInfo, Retry
from harness.llm.errors import ContextOverflowError, HistoryRefusedError, PicturesRefusedError
from harness.llm.types import Response
from harness.session.events import Retrying, Streamed
from harness.session.items import ContextReset, ResetCause


@dataclass(frozen=True, slots=True)
class ModelRequester:
    """A session's model, and how its requests are built."""

    model: ModelAdapter
    builder: ContextBuilder
    cache_key: str
    observer: Observer
    clock: Clock

    async def ask(
        self, context: Context, meter: CostMeter, resets: ContextResetter
    ) -> Response | ContextReset:
        """The response, or a reset to record first. It records only costs, so it can be cancelled."""
        info = self._info(context.window)
        if reset := await resets.before_request(info):
            return reset
        # Some servers would cut such a request down in silence.
        if info.context_window is not None and context.tokens > info.context_window:
            raise ContextOverflowError(
                f"The request takes about {context.tokens} tokens, and the model's window is "
                f"{info.context_window}. Send a shorter message, or use a model with a larger window."
            )
        try:
            return await meter.complete(self.builder.build(context, self.cache_key), "turn", self._show)
        except ContextOverflowError as error:
            if reset := await resets.make(
                "overflow", self._info(error.window or context.window), error.window
            ):
                return reset
            raise ContextOverflowError(
                f"The request is larger than the model's window, and cannot be shrunk further. {error}"
            ) from error
        except (PicturesRefusedError, HistoryRefusedError) as error:
            is_picture = isinstance(error, PicturesRefusedError)
            cause: ResetCause = "pictures_refused" if is_picture else "history_refused"
            if reset := await resets.make(cause, info):
                return reset
            raise

    def _info(self, named_window: int | None) -> ModelInfo:
        info = self.model.info
        windows = [window for window in (info.context_window, named_window) if window]
        return replace(info, context_window=min(windows, default=None))

    def _show(self, progress: Delta | Retry) -> None:
        match progress:
            case Delta():
                self.observer(Streamed(at=self.clock(), kind=progress.kind, text=progress.text))
            case Retry():
                self.observer(Retrying(at=self.clock(), reason=progress.reason, delay=progress.delay))
