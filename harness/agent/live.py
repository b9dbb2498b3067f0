"""A session while this process is its one writer."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace

from harness.agent.broadcast import Broadcast
from harness.agent.checkpoints import Checkpoints
from harness.agent.outcome import CheckResult, Outcome
from harness.agent.provision import Provision
from harness.agent.settings import Settings
from harness.agent.spans import traced_run
from harness.context.builder import ContextBuilder
from harness.coordinator.asking import Asker
from harness.coordinator.coordinator import Coordinator
from harness.coordinator.intake import Intake
from harness.coordinator.journal import Journal
from harness.coordinator.state import sandbox_crash_id
from harness.errors import HarnessError
from harness.llm.adapter import ModelAdapter
from harness.sandbox import Sandbox
from harness.sandbox.lifetime import to_completion
from harness.session.inputs import Crash, Stop
from harness.session.items import Framed
from harness.text import clean
from harness.tools import AsUser, ToolRegistry, Translator, default_tools, system_prompt
from sandbox_agent.manager import OperationManager

_CHECK_OUTPUT_BYTES = 64 << 10


class LiveSession:
    def __init__(
        self,
        *,
        session_id: str,
        settings: Settings,
        journal: Journal,
        intake: Intake,
        provision: Provision,
        model: ModelAdapter,
        own_tools: Sequence[Translator],
        builder: ContextBuilder,
        events: Broadcast,
    ) -> None:
        self.journal = journal
        self.intake = intake
        self.provision = provision
        self._session_id = session_id
        self._settings = settings
        self._own_tools = own_tools
        self._events = events
        self._checkpoints = Checkpoints(model, provision, journal)
        self._asker = Asker(self._checkpoints, builder, settings.folder_name, events, time.time)

    async def start(self) -> Sandbox:
        """Have a sandbox ready. It does nothing if there is one."""
        before = self.journal.state.sandbox
        box, told = await self.provision.ensure()
        if told:
            crash_id = sandbox_crash_id(before.boot_id if before else f"before-{self._session_id}")
            self.intake.put_first(Crash(id=crash_id, of="sandbox", text=told), time.time())
        await to_completion(self.journal.commit())
        return box

    async def run(self) -> Outcome:
        with traced_run(self._events, self._session_id, self._settings.model):
            return await self._run()

    async def _run(self) -> Outcome:
        box = await self.start()
        coordinator = Coordinator(
            journal=self.journal,
            intake=self.intake,
            asker=self._asker,
            tools=self._frame(box),
            operations=box.operations,
            recover=self._recover,
            budget=self._settings.budget,
        )
        running = asyncio.create_task(self._run_and_save(coordinator))
        try:
            outcome = await asyncio.shield(running)
        except asyncio.CancelledError:
            self.intake.offer(Stop())
            await to_completion(running)
            raise
        if self._settings.check and outcome.status in ("finished", "out_of_budget"):
            return replace(outcome, check=await self._check(self._settings.check))
        return outcome

    async def wait_for_message(self) -> None:
        changed = asyncio.Event()
        async with self.intake.listening(changed.set):
            while True:
                self.intake.accept(time.time())
                if self.journal.state.user_spoke:
                    return
                await changed.wait()
                changed.clear()

    async def _run_and_save(self, coordinator: Coordinator) -> Outcome:
        state = self.journal.state
        try:
            end = await coordinator.run()
        finally:
            await self._checkpoints.aclose()
        try:
            await self._checkpoints.finish()
        except HarnessError as error:
            reason = f"{end.reason} The last changes to the workspace could not be saved. {error}"
            end = replace(end, status="failed", reason=reason.strip(), error=end.error or error)
        workspace = self.provision.workspace
        if workspace and state.call_ids and workspace.skipped:
            self._events.notice(
                f"These files are in no checkpoint: {', '.join(workspace.skipped)}", "warning"
            )
        return Outcome(
            session=self._session_id,
            status=end.status,
            reason=end.reason,
            text=state.last_response.message.text if state.last_response else "",
            spent=state.spent,
            error=end.error,
            workspace=workspace,
            checkpoint=state.checkpoint,
        )

    async def _recover(self) -> tuple[OperationManager, str]:
        await self._checkpoints.aclose()
        box, told = await self.provision.ensure()
        return box.operations, told

    def _frame(self, box: Sandbox) -> ToolRegistry:
        """Choose the tools. What requests open with stays as first sent, unless a choice changed it."""
        settings, context, info = self._settings, self.journal.state.context, self._asker.model.info
        tools = choose_tools(settings, self._own_tools, box.environment.shell, info.sees_images)
        names = [[schema.name for schema in schemas] for schemas in (tools.schemas, context.tools)]
        preface = f"{settings.system_prompt}\n\n" if settings.system_prompt else ""
        if info.name != context.model or names[0] != names[1] or not context.system.startswith(preface):
            system = preface + system_prompt(
                box.environment,
                settings.skills if "SkillUse" in names[0] else (),
                settings.instructions,
                network=box.spec.network,
                allowed_hosts=box.spec.allow_hosts,
                user=settings.run_as,
            )
            self.journal.record(Framed(at=time.time(), model=info.name, system=system, tools=tools.schemas))
        return tools

    async def _check(self, command: str) -> CheckResult:
        box = await self.start()
        for destination, source in self._settings.check_files.items():
            await box.upload(source, destination)
        self._events.notice(f"Checking: {command}")
        done = await box.run(command, merge_output=True, max_output=_CHECK_OUTPUT_BYTES)
        return CheckResult(done.exit_code, clean(done.stdout.decode(errors="replace")))


def choose_tools(
    settings: Settings, own: Sequence[Translator], shell: str = "/bin/bash", sees_images: bool = True
) -> ToolRegistry:
    """The host's own tools, and the standard ones that it named and that are of use here."""
    standard = default_tools(skills=settings.skills, shell=shell, sees_images=sees_images)
    named = [tool for tool in standard if settings.tools is None or tool.schema.name in settings.tools]
    return ToolRegistry(
        [AsUser(tool, settings.run_as) if settings.run_as else tool for tool in (*named, *own)]
    )
