"""Sentences as inputs, and the names of tokens and classes."""

import sys

import pytest
import torch
from torch import nn

from sample_models import gpt
from tdebug.loading.loader import load
from tdebug.protocol.options import LoadOptions, Refusal
from tests.support import ROOT, commands, replies, tdebug, write

LETTERS = [chr(number) if 32 <= number < 127 else f"<{number}>" for number in range(128)]
WORDS = f"""
    import sys
    sys.path.insert(0, {str(ROOT)!r})
    from sample_models.gpt import GPT

    class Tokenizer:
        words = "[b]old[/b] the cat sat on mat".split() + [f"w{{n}}" for n in range(122)]
        vocab_size = 128

        def encode(self, text):
            return [self.words.index(word) for word in text.split()]

        def decode(self, ids):
            return " ".join(self.words[n] for n in ids)

    tokenizer = Tokenizer()
    model = GPT()
"""


@pytest.fixture
def words(tmp_path):
    return write(tmp_path / "words.py", WORDS)


def test_the_file_s_tokenizer_makes_the_input_and_limits_are_named_with_both_numbers(words, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert load(LoadOptions(target=str(words), inputs=["text:the cat sat"]), print).args[0].tolist() == [[1, 2, 3]]
    with pytest.raises(Refusal, match=r"40 tokens, and GPT takes at most 32"):
        load(LoadOptions(target=str(words), inputs=["text:" + "cat " * 40]), print)
    with pytest.raises(Refusal, match="--tokenizer"):
        load(LoadOptions(target=str(ROOT / "sample_models/gpt.py"), inputs=["text:cat"]), print)


def test_names_stay_text_and_are_kept_in_a_saved_file(words, tmp_path):
    looks = "print tokens", "topk", "values at('blocks.0.attn').attention"
    live = tdebug(words, "-i", "text:the [b]old[/b] cat", *commands("continue", *looks, f"save {tmp_path}/a.tdb"))
    saved = tdebug(tmp_path / "a.tdb", "--batch", *(f"--command={look}" for look in looks))
    tokens, top = replies(live)[1:3]
    assert tokens["value"] == ["the", "[b]old[/b]", "cat"]
    assert saved.returncode == 0 and top["topk"][0]["label"] in saved.stdout and saved.stdout.count("[b]old[/b]") >= 2


def test_topk_is_the_softmax_at_the_last_position(debug, device):
    model, ids = gpt.GPT(), gpt.example_inputs[0]
    best = model(ids)[0, -1].softmax(0).topk(3)
    run = debug(model.to(device), ids.to(device), labels=LETTERS)
    assert "continue" in run.error("topk")
    found = run("continue", "topk -k 3")["topk"]
    assert [(each["index"], each["label"]) for each in found] == [(n, LETTERS[n]) for n in best.indices.tolist()]
    assert [each["probability"] for each in found] == pytest.approx(best.values.tolist(), rel=1e-4)


def test_tokens_follow_their_axis_and_their_sample(debug):
    run = debug(gpt.GPT(), *gpt.example_inputs, labels=LETTERS)
    run("continue", "select blocks.0.attn")
    for sample, text in enumerate(["to be, or", "all the w"]):
        picture = run(f"map attention --channel 1 --at {sample},0,0,0")["map"]
        assert "".join(picture["column_labels"]).startswith(text[:: picture["block"][1]])
    hidden = run("map out")["map"]
    assert hidden["row_labels"][0] == "t" and not hidden["column_labels"]


def test_an_axis_that_only_has_as_many_places_gets_no_names(debug):
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3))
    run = debug(model, torch.randn(3, 3), labels=["ant", "bee", "cow"])
    run("continue")
    assert run.text("values out").count("bee") == 1
    assert "bee" not in run.text("values x") + run.text("values at('0').out")


def test_labels_of_the_wrong_length_are_refused_with_both_numbers(debug):
    run = debug(nn.Linear(4, 3), torch.randn(2, 4), labels=["ant", "bee"])
    assert "2 names, but the model has 3 classes" in run.text("continue")
    assert "2 names, but out has 3 classes" in run.error("topk") and "ant" not in run.text("values out")


def test_probabilities_are_not_normalised_again(debug):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.Softmax(-1)), torch.randn(1, 4)
    best = model(x).max().item()
    assert debug(model, x)("continue", "topk")["topk"][0]["probability"] == pytest.approx(best)


def test_each_evaluates_at_every_matching_call(debug, device):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)).to(device), torch.randn(3, 4).to(device)
    norms = [model[0](x).norm().item(), model(x).norm().item()]
    run = debug(model, x)
    rows = run("continue", "each Linear out.norm()")["each"]
    assert [row["module"] for row in rows] == ["0", "2"]
    assert [row["value"] for row in rows] == pytest.approx(norms)
    assert ["error" in row for row in run("each Linear out[0, 3]")["each"]] == [False, True]
    assert "NameError" in run.error("each Linear nothing") and "no module matches" in run.error("each Conv2d out")


def test_a_variable_of_the_user_s_keeps_its_name(train):
    def script():
        tokens, attention = 7, "mine"
        nn.Linear(2, 2)(torch.ones(tokens, 2))
        raise ValueError(attention)

    run = train(script, record=True)
    run("break Linear", "continue")
    assert run.value("tokens, attention") == [7, "mine"]


def test_a_labels_file_as_an_editor_leaves_it(tmp_path):
    (tmp_path / "names").write_bytes("\ufeffdisc \r\n \r\n triangle\r\n  \r\n".encode())
    found = replies(tdebug("demo", "cnn", "--labels", tmp_path / "names", *commands("continue", "topk")))[1]["topk"]
    assert {each["index"]: each["label"] for each in found} == {0: "disc", 1: " ", 2: " triangle"}
