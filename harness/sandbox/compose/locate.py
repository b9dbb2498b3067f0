"""Finds where a group's main service expects the project, before anything is built or copied."""

from harness.images.progress import OnProgress
from harness.sandbox.compose import tool
from harness.sandbox.compose.project import Project
from harness.sandbox.compose.read import checked_compose, main_name
from harness.sandbox.compose.section import Section
from harness.sandbox.compose.workspace import place_in
from harness.sandbox.spec import SandboxSpec


def locate_workspace(spec: SandboxSpec, progress: OnProgress) -> str | None:
    """The place for the workspace of `spec.compose`, or None if neither spec nor files name one. It blocks.

    Raises:
        ComposeError: The files are invalid, or do not go with the spec's `workdir`.
    """
    chosen, compose = spec.workdir, checked_compose(spec)
    if compose.devcontainer:
        from harness.sandbox.devcontainer.file import DevContainer
        from harness.sandbox.devcontainer.read import initialize

        file = DevContainer(spec)
        if file.config.docker_compose_file or file.config.run_args:  # It may write files that those name.
            initialize(file, spec, progress)
        spec = file.as_spec()
        compose = checked_compose(spec)
    project = Project.of(compose, spec.trust_environment)
    document = tool.resolve(compose, project, progress, warn=False)
    service = document["services"].get(main_name(spec, Section(document, project).named("services")), {})
    source = compose.workspace.source if compose.workspace else None
    place = place_in(service, source, chosen) or spec.workdir or service.get("working_dir")
    return None if place == "/" else place
