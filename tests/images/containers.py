"""Runs a program with Docker alone, so that these tests judge the images and not the sandbox."""


def run(api, image, argv, *, volumes=None, binds=(), read_only=False, **options):
    """Returns what it printed. It must succeed."""
    binds = [*binds, *(f"{name}:{path}:ro" for name, path in (volumes or {}).items())]
    host = api.create_host_config(binds=binds, network_mode="none", read_only=read_only)
    if "command" not in options:
        options["entrypoint"] = list(argv)
    container = api.create_container(image, host_config=host, **options)["Id"]
    try:
        api.start(container)
        status = api.wait(container)["StatusCode"]
        output = api.logs(container).decode()
    finally:
        api.remove_container(container, force=True)
    assert status == 0, output
    return output.strip()
