"""A real browser, in a network namespace whose only interface is its loopback."""

import subprocess
from pathlib import Path

import pytest
from PIL import Image

from harness.testing import bash, call, reply
from tests.cli.conftest import farhand, model  # noqa: F401
from tests.cli.driving import through
from tests.ports.chromium import tab_in_network_of

pytestmark = pytest.mark.slow

ONLY_LOOPBACK = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
MARKUP = "<script>document.title = 'owned'</script><img src=x onerror=\"document.title = 'owned'\">"


def test_chromium_loads_a_forwarded_page_its_websocket_and_a_sessions_page(farhand, model, project, tmp_path):  # noqa: F811
    Image.new("RGB", (40, 30), "teal").save(project / "teal.png")
    server = model(
        reply(MARKUP, bash("echo two >> notes.txt")), call("ViewImage", path="teal.png"), "All done."
    )
    farhand("run", "Add a line", *through(server))
    farhand("show", "--html", page := tmp_path / "session.html")

    box = farhand("sandbox", "up").out.strip()
    source = Path(__file__).with_name("web_server.py").read_text()
    farhand("exec", "--sandbox", box, "sh", "-c", 'python3 -c "$0" >/dev/null 2>&1 &', source)
    farhand("exec", "--sandbox", box, "sh", "-c", "until curl -s localhost:8000; do sleep 0.05; done")
    argv = [*ONLY_LOOPBACK, farhand.program, "forward", "--sandbox", box, "8080:8000"]
    forward = farhand.cleanup.enter_context(subprocess.Popen(argv, stdout=subprocess.PIPE, env=farhand.env))
    farhand.cleanup.callback(forward.terminate)
    url = forward.stdout.readline().decode().split()[0]

    with tab_in_network_of(forward.pid, tmp_path / "browser") as tab:
        tab.load(url)
        assert tab.evaluate("[location.port, document.title]") == ["8080", "In the sandbox"]
        assert [tab.evaluate(f"ask('{word}')") for word in ("stressed", "drawer")] == ["desserts", "reward"]

        tab.load(page.as_uri())
        tab.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        shown = tab.evaluate("document.body.innerText")
        assert [
            text for text in ("Add a line", MARKUP, "notes.txt", "+two", "All done.") if text not in shown
        ] == []
        assert "Add a line" in tab.evaluate("document.title")
        assert tab.evaluate("[...document.images].map(each => [each.naturalWidth, each.naturalHeight])") == [
            [40, 30]
        ]
        # A style sheet that the page's policy refused would have no rules.
        assert tab.evaluate("document.styleSheets[0].cssRules.length") > 10
        assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
        bars = tab.evaluate(
            "[...document.querySelectorAll('svg a')].map(each => each.getBoundingClientRect().width)"
        )
        assert len(bars) >= 5
        assert min(bars) > 0
        assert tab.complaints == []
