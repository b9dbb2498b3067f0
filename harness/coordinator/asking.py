"""Gets a turn's response from the model, or else the context reset that must come first."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from harness.context.builder import ContextBuilder
from harness.coordinator.calls import label
from harness.coordinator.journal import Observer
from harness.coordinator.state import State
from harness.llm.adapter import Delta, ModelAdapter, ModelInfo, Retry
from harness.llm.errors import (
    ContextOverflowError,
    HistoryRefusedError,
    ModelAccessError,
    ModelError,
    PicturesRefusedError,
)
from harness.llm.types import Request, Response
from harness.session.events import Retrying, Streamed
from harness.session.items import ContextReset, ResetCause

_MOST_RESETS_IN_A_TURN = 8
_REFUSALS = (ContextOverflowError, PicturesRefusedError, HistoryRefusedError)


@dataclass(frozen=True, slots=True)
class Asker:
    """Stores nothing, so it can be cancelled at any point."""

    model: ModelAdapter
    builder: ContextBuilder
    cache_key: str
    observer: Observer
    clock: Callable[[], float]

    async def ask(self, state: State) -> Response | ContextReset:
        context = state.context
        info = self._info(context.window)
        for cause in self.builder.review(context, info):
            if cause not in state.resets and (reset := await self._reset(state, cause)):
                return reset
        # Some servers would cut such a request down in silence.
        if info.context_window is not None and context.tokens > info.context_window:
            raise ContextOverflowError(
                f"The request takes about {context.tokens} tokens, and the model's window is "
                f"{info.context_window}. Send a shorter message, or use a model with a larger window."
            )
        try:
            return await self.model.complete(self.builder.build(context, self.cache_key), self._progress)
        except ContextOverflowError as error:
            if reset := await self._reset(state, "overflow", error.window):
                return reset
            raise ContextOverflowError(
                f"The request is larger than the model's window, and cannot be shrunk further. {error}"
            ) from error
        except (PicturesRefusedError, HistoryRefusedError) as error:
            cause = "pictures_refused" if isinstance(error, PicturesRefusedError) else "history_refused"
            if reset := await self._reset(state, cause):
                return reset
            raise

    def _info(self, named_window: int | None) -> ModelInfo:
        info = self.model.info
        windows = [window for window in (info.context_window, named_window) if window]
        return replace(info, context_window=min(windows, default=None))

    async def _reset(self, state: State, cause: ResetCause, window: int | None = None) -> ContextReset | None:
        if len(state.resets) >= _MOST_RESETS_IN_A_TURN:
            return None
        info = self._info(window or state.context.window)
        draft = self.builder.draft(state.context, info, cause, state.resets.count(cause))
        if draft is None:
            return None
        summary = await self._summarise(state, draft.summary_request) if draft.summary_request else None
        running = [label(call) for call in state.running.values()]
        messages = draft.finish(summary.message.text if summary else None, running)
        reset = ContextReset(
            at=self.clock(), cause=cause, messages=messages, report=draft.report, window=window
        )
        return reset.model_copy(update={"usage": summary.usage, "cost": summary.cost}) if summary else reset

    async def _summarise(self, state: State, request: Request) -> Response | None:
        try:
            return await self.model.complete(request, lambda _: None)
        except _REFUSALS:
            return None
        except ModelError as error:
            # A summary is worth one resume. After that it may be the very thing that cannot be had.
            if isinstance(error, ModelAccessError) or not state.failed_before:
                raise
            return None

    def _progress(self, progress: Delta | Retry) -> None:
        match progress:
            case Delta():
                self.observer(Streamed(at=self.clock(), kind=progress.kind, text=progress.text))
            case Retry():
                self.observer(Retrying(at=self.clock(), reason=progress.reason, delay=progress.delay))
