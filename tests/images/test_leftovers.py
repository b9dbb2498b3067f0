import secrets
from datetime import timedelta

from harness import images
from harness.images import layers
from harness.images.catalog import PACKAGES_LABEL, RUNTIME_LABEL, engine_architecture
from harness.images.progress import silent
from harness.images.runtime import runtime_hash


def test_only_outdated_images_with_farhands_own_names_are_pruned(api, own_images, tmp_path):
    architecture = engine_architecture(api)
    (tmp_path / "tree").mkdir()
    layer = layers.pack(tmp_path / "tree")

    def image(repository, labels):
        name = f"{repository}:{secrets.token_hex(8)}"
        layers.load(api, name, [layer], architecture, {"Labels": labels}, silent)
        own_images.append(name)
        return name

    outdated = {image("farhand-baked", {RUNTIME_LABEL: "old"}), image("farhand-workspace", {})}
    outdated.add(image("farhand-setup", {}))
    image("farhand-baked", {RUNTIME_LABEL: runtime_hash(architecture)})
    image("farhand-workspace", {PACKAGES_LABEL: "nodejs"})
    image("farhand-test-derived", {RUNTIME_LABEL: "old"})

    def found(age):
        return [leftover for leftover in images.find_leftovers(api, age) if leftover.name in own_images]

    assert found(timedelta(hours=1)) == []
    assert {leftover.name for leftover in images.remove_leftovers(api, found(timedelta(0)))} == outdated
    assert {name for name in own_images if not api.images(name)} == outdated
