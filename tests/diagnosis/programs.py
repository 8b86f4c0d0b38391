"""Small programs for the tests. The line that a finding must name ends in `# here`."""

import warnings

import torch
from torch import nn

import tdebug


def net(forward, **parts):
    model = type("Net", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(model, name, part)
    return model


def mlp(*sizes, act=nn.ReLU):
    layers = [part for a, b in zip(sizes, sizes[1:]) for part in (nn.Linear(a, b), act())]
    return nn.Sequential(*layers[:-1])


def square(output):
    return output.float().pow(2).mean()


def check(model, *args, loss=None, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        report = tdebug.check(model, args, kwargs, loss_fn=loss)
    assert [skipped for skipped in report.skipped if "itself failed" in skipped.reason] == []
    return report


def named(report, kind, *phrases, module=..., marked=True):
    """The one error or warning, which must be of this kind, on the marked line, and say these things."""
    faults = [finding for finding in report.findings if finding.severity != "note"]
    assert [finding.kind for finding in faults] == [kind], str(report)
    finding = faults[0]
    assert not marked or finding.source.endswith("# here"), str(report)
    assert module in (..., finding.module), str(report)
    text = " ".join([finding.message, *finding.details, finding.hint])
    assert all(phrase in text for phrase in phrases), text
    assert finding.hint and finding.call is not None
    return finding


def batch(rows=8, features=6):
    return torch.randn(rows, features)


def recorded(driver):
    driver.finish()
    return driver.session.recording


def diagnosis(driver):
    """At the end of the run."""
    driver.finish()
    driver("findings")
    return driver.session.run.diagnosed
