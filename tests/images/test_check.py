import pytest

from harness.errors import UsageError
from harness.sandbox import Mount
from harness.sandbox.check import check
from tests import foreign_images


def troubles(report):
    return {finding.subject: finding.status for finding in report.findings if finding.status != "works"}


async def test_everything_works_in_the_default_image():
    report = await check()
    assert report.usable
    assert troubles(report) == {}
    assert len(report.findings) == 6


async def test_a_small_image_is_usable_and_its_gaps_are_named():
    report = await check(foreign_images.non_root())
    assert report.usable
    assert troubles(report) == {"shell": "limited", "tools": "limited", "certificates": "limited"}
    details = {finding.subject: finding.detail for finding in report.findings}
    assert "user 4321" in details["start"]
    assert "/srv/app" in details["workspace"]
    assert "git" in details["tools"]
    assert "sed" not in details["tools"]


async def test_an_image_with_no_shell_serves_files_but_not_a_session():
    report = await check(foreign_images.no_shell())
    assert not report.usable
    assert troubles(report) == {"shell": "fails"}


async def test_an_image_that_cannot_start_is_a_finding():
    report = await check(foreign_images.with_config(User="ghost"))
    assert troubles(report) == {"start": "fails"}
    assert "ghost" in report.findings[0].detail


async def test_a_check_never_writes_to_the_host(tmp_path):
    with pytest.raises(UsageError, match="neither mounts"):
        await check(mounts=[Mount(tmp_path, "/workspace")])


@pytest.mark.slow
async def test_debian_with_no_python_lacks_only_tools_and_certificates():
    assert troubles(await check(foreign_images.debian())) == {"tools": "limited", "certificates": "limited"}
