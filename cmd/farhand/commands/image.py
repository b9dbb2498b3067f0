"""`farhand image build`, `list` and `check`."""

import os
import time
from typing import TYPE_CHECKING, Annotated

import typer

from farhand import status
from farhand.display import terminal, words
from farhand.display.live_area import LiveArea
from farhand.options.groups import EngineOptions, SandboxSpecOptions
from farhand.options.settings import with_settings
from harness.errors import UsageError
from harness.text import one_line

if TYPE_CHECKING:
    from docker import APIClient


async def build(
    options: EngineOptions,
    packages: Annotated[
        list[str] | None,
        typer.Option("--with", metavar="PACKAGE", help="Add a conda-forge package to the default image."),
    ] = None,
    dockerfile: Annotated[
        str | None,
        typer.Option("--dockerfile", "-f", metavar="PATH", help="Build this, or the one in this folder."),
    ] = None,
    context: Annotated[
        str | None, typer.Option(metavar="DIR", help="Default: the Dockerfile's folder.")
    ] = None,
    build_arg: Annotated[list[str] | None, typer.Option(metavar="NAME[=VALUE]", help="For its ARG.")] = None,
    target: Annotated[str | None, typer.Option(metavar="STAGE", help="The Dockerfile's last stage.")] = None,
    base: Annotated[
        str | None, typer.Option("--from", metavar="IMAGE", help="Take this image as it is, to bake or push.")
    ] = None,
    architecture: Annotated[
        str | None, typer.Option(metavar="NAME", help="amd64 or arm64. Default: the engine's.")
    ] = None,
    bake: Annotated[bool, typer.Option("--bake", help="Put Farhand's runtime inside the image.")] = False,
    tag: Annotated[str | None, typer.Option("--tag", "-t", metavar="NAME", help="Name the image.")] = None,
    push: Annotated[
        str | None,
        typer.Option(metavar="REGISTRY", help="Push it and the runtime there, as a cluster needs."),
    ] = None,
) -> None:
    """Build the default image, or another, with the runtime that it needs. Prints the image's name.

    Example:
      farhand image build --with nodejs --tag my-project:dev
      farhand image build --dockerfile . --tag my-project:dev
      farhand image build --from debian:13 --bake
      farhand image build --architecture amd64 --push registry.example/team
    """
    from harness import images
    from harness.images.definition import architecture_named

    architecture = architecture and architecture_named(architecture).name
    if sum(map(bool, (packages, dockerfile, base))) > 1:
        raise UsageError("Give only one of --with, --dockerfile and --from.")
    if (context or build_arg or target) and not dockerfile:
        raise UsageError("--context, --build-arg and --target need --dockerfile.")

    def work(api: "APIClient", progress: images.OnProgress) -> list[str]:
        if dockerfile:
            image = images.build_dockerfile(
                api,
                dockerfile,
                context=context,
                arguments=_arguments(build_arg),
                target=target,
                platform=architecture and f"linux/{architecture}",
                progress=progress,
            )
        elif base:
            image = images.pull(api, base, progress, architecture=architecture)
        else:
            image = images.build_workspace(api, packages or (), architecture=architecture, progress=progress)
        if bake:
            image = images.bake(api, image.name, progress)
        name = images.tag(api, image.name, tag) if tag else image.name
        if push is None:
            if not image.has_runtime:
                images.runtime_volumes(api, image.architecture, progress)
            return [name]
        both = (name, images.runtime_image(api, image.architecture, progress))
        return [
            images.push(api, each, f"{push.rstrip('/')}/{each.rpartition('/')[2]}", progress) for each in both
        ]

    with LiveArea() as live_area:
        names = await with_settings(options).docker_daemon().call_without_timeout(work, live_area.progress)
    terminal.stdout.print_lines([name] for name in names)


def _arguments(given: list[str] | None) -> dict[str, str]:
    parts = (each.partition("=") for each in given or ())
    return {
        name: value if sign else os.environ[name] for name, sign, value in parts if sign or name in os.environ
    }


async def list_built(options: EngineOptions) -> None:
    """List the images that Farhand has built, the newest first.

    Example:
      farhand image list
    """
    from harness import images

    rows = [
        (
            image.name,
            f"{image.size / 1e6:,.0f} MB",
            words.age(time.time() - image.created.timestamp()),
            one_line(" ".join(image.aliases)),
            one_line(image.packages),
        )
        for image in await with_settings(options).docker_daemon().call(images.list_images)
    ]
    terminal.stdout.print_table(("IMAGE", "SIZE", "BUILT", "ALSO NAMED", "WITH"), rows)


async def check(
    options: SandboxSpecOptions,
    name: Annotated[
        str | None, typer.Argument(metavar="IMAGE", help="Default: the one in your settings.")
    ] = None,
) -> int:
    """Start a sandbox from an image, and say what works there. Exits with 1 if a session could not.

    Example:
      farhand image check my-project:dev
    """
    from harness.sandbox.check import check as check_image

    if name is not None:
        options = options.model_copy(update={"image": name})
    with LiveArea() as live_area:
        report = await check_image(with_settings(options).sandbox_spec(), hooks=live_area.hooks())
    for each in report.findings:
        mark = (terminal.CHECK_STYLES[each.status], f"{each.status:<8}")
        terminal.stdout.print(mark, f"{each.subject:<13}", one_line(each.detail, 1000))
    return status.FINISHED if report.usable else status.FAILED
