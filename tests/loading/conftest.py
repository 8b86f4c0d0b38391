import sys
import textwrap
from pathlib import Path

import pytest

from tdebug.loading import load
from tdebug.protocol.options import LoadOptions, Refusal

HEADER = "import torch\nfrom torch import nn\n"
NET = """
class Net(nn.Module):
    def __init__(self, width=6, classes=3):
        super().__init__()
        self.hidden = nn.Linear(width, 4)
        self.head = nn.Linear(4, classes)

    def forward(self, x):
        return self.head(self.hidden(x).relu())
"""


class Folder:
    """The working directory of a test."""

    def write(self, source, name="net.py"):
        """Write a file that starts with torch's imports. A line `NET` stands for a small model class."""
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(HEADER + textwrap.dedent(source).replace("NET\n", NET).replace("NET", NET), "utf-8")
        return path

    def load(self, target="net.py", **options):
        return load(LoadOptions(target=target, **options), lambda waiting: None)

    def refusal(self, target="net.py", **options):
        with pytest.raises(Refusal) as raised:
            self.load(target, **options)
        assert "Traceback" not in str(raised.value)
        return raised.value


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield Folder()
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
