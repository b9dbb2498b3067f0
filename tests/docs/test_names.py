import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_no_two_public_classes_share_a_name():
    sources = [path for root in ("harness", "cmd", "sandbox_agent") for path in (ROOT / root).rglob("*.py")]
    written = (path.read_text() for path in sources if "_pb2" not in path.name)
    names = Counter(name for text in written for name in re.findall(r"(?m)^class ([A-Z]\w*)", text))
    assert names["Sandbox"]
    assert [name for name, count in names.items() if count > 1] == []
