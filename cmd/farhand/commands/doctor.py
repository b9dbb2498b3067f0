"""`farhand doctor`: prints the checks of this machine."""

from contextlib import aclosing
from dataclasses import asdict

from farhand import status
from farhand.display import terminal
from farhand.display.live_area import LiveArea
from farhand.options.arguments import JsonLines
from farhand.options.groups import ModelOptions, SandboxSpecOptions
from farhand.options.settings import with_settings
from harness.text import one_line


class DoctorOptions(SandboxSpecOptions, ModelOptions):
    """The sandbox and the model to check."""


async def doctor(options: DoctorOptions, as_json: JsonLines = False) -> int:
    """Check git, the disk, keys, the engine, images and the route. Exits with 1 if any of them fails.

    It starts a sandbox, so it builds the images if they are missing. Only with the flag --model does it
    call a model, for a few short requests that try a real tool call.

    Example:
      farhand doctor
      farhand doctor --model openai-chat:qwen3 --base-url http://localhost:8000/v1
    """
    from harness.doctor import ModelChoice, examine

    chosen, code = with_settings(options), status.FINISHED
    model = None
    if chosen.model:
        model = ModelChoice(
            chosen.model, chosen.base_url, chosen.effort, chosen.context_window, chosen.max_output_tokens
        )
    with LiveArea() as live_area:
        hooks = live_area.hooks(ask=False)
        diagnoses = examine(chosen.sandbox_spec(), model, try_model=bool(options.model), hooks=hooks)
        async with aclosing(diagnoses):
            async for each in diagnoses:
                live_area.clear()
                if each.status == "fails":
                    code = status.FAILED
                if as_json:
                    terminal.stdout.print_json({"version": 1, **asdict(each)})
                    continue
                mark = (terminal.CHECK_STYLES[each.status], f"{each.status:<9}")
                terminal.stdout.print(mark, ("bold", f"{each.subject:<8}"), one_line(each.detail, 1000))
                if each.remedy:
                    terminal.stdout.print(" " * 17, ("cyan", each.remedy))
    return code
