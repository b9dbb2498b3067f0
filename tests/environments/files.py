"""Writes projects with Compose files and dev containers."""

import json

import yaml


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def compose_file(folder, image, **services):
    services = {name: {"image": image, **keys} for name, keys in services.items()}
    put(folder, {"compose.yaml": yaml.safe_dump({"services": services})})
    return folder / "compose.yaml"


def devcontainer(folder, **properties):
    put(folder, {".devcontainer/devcontainer.json": json.dumps(properties)})
    return folder
