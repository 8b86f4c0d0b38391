"""The manual's examples and the faulty samples."""

import re
import runpy

import pytest

from tdebug.diagnosis.rules import RULES
from tests.diagnosis.programs import check, named
from tests.support import ROOT

PAGE = (ROOT / "docs" / "findings.md").read_text()
PREAMBLE = re.search(r"```python\n(.*?)```", PAGE, re.S)[1]
EXAMPLES = dict(re.findall(r"### (\S+)\n.*?```python\n(.*?)```", PAGE, re.S))


def test_every_kind_has_an_example():
    assert set(EXAMPLES) == {rule.kind for rule in RULES}


@pytest.mark.parametrize("kind", EXAMPLES)
def test_an_example_gives_its_kind(kind, tmp_path):
    file = tmp_path / "example.py"
    file.write_text(PREAMBLE + EXAMPLES[kind])
    report = runpy.run_path(str(file))["report"]
    assert report.findings[0].kind == kind, str(report)
    assert report.ok == kind.startswith("export")


@pytest.mark.parametrize(
    ("name", "kind", "module", "source"),
    [
        ("nan_in_attention", "nonfinite-forward", "attention", "scores.softmax"),
        ("detached_branch", "no-gradient", "", ".detach()"),
        ("shape_mismatch", "exception", "head", "self.head(flat)"),
        ("vanishing_gradient", "vanishing-gradient", ..., "self.layers(x)"),
    ],
)
def test_a_sample_gives_its_finding(name, kind, module, source):
    sample = runpy.run_path(str(ROOT / "sample_models" / f"{name}.py"))
    report = check(sample["model"], *sample["example_inputs"], loss=sample.get("loss_fn"))
    assert source in named(report, kind, module=module, marked=False).source
