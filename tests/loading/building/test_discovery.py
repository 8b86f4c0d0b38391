"""Which model a file is about, and how it is built."""

import shlex

import pytest
from torch import nn

from tdebug.protocol.options import LoadOptions, command_line

CONFIGURED = """
from dataclasses import dataclass

@dataclass
class LMConfig:
    vocab: int = 90
    width: int = 8
    inner: int = 0
    def __post_init__(self):
        self.inner = self.inner or 2 * self.width

class LM(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.tokens, self.block = nn.Embedding(config.vocab, config.width), Block(config)
    def forward(self, ids):
        return self.block(self.tokens(ids))

class Block(nn.Linear):
    def __init__(self, config):
        super().__init__(config.width, config.inner)
"""
TWO = """
NET
class Critic(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
"""


@pytest.mark.parametrize(
    "rest",
    [
        "model = Net(classes=7)\nother = Net()",
        "net = Net(classes=7).to('cpu')\ncriterion = nn.CrossEntropyLoss()",
        "if __name__ == '__main__':\n    n = 7\n    net = Net(classes=n)",
        "def test():\n    print(Net(6, 7)(torch.zeros(1, 6)))",
        "def main(n):\n    net = Net(6, n)\nif __name__ == '__main__':\n    main(7)",
        "def seven():\n    net = Net(6, 7)\n    return net",
        "n = 7\nnet = Net(6, n)\nn = 9",
        "import argparse\np = argparse.ArgumentParser()\np.add_argument('--n', default=7)\n"
        "p.add_argument('data')\nargs = p.parse_args()\nnet = Net(6, args.n)",
        "for rate in (0.1, 0.2):\n    net = Net(6, 7)\n    net(torch.ones(6)).sum().backward()",
    ],
)
def test_it_is_built_as_the_file_builds_it(folder, rest):
    folder.write("NET\n" + rest)
    assert folder.load().model.head.out_features == 7
    assert folder.load(arguments=["classes=2"]).model.head.out_features == 2


def test_the_root_class_is_not_the_last_one(folder):
    folder.write(CONFIGURED)
    loaded = folder.load()
    assert type(loaded.model).__name__ == "LM"
    assert any("LMConfig()" in note for note in loaded.notes)


def test_a_config_field_goes_through_the_constructor(folder):
    folder.write(CONFIGURED)
    assert folder.load(arguments=["config.width=5"]).model.block.out_features == 10
    assert folder.load("net.py:LM(LMConfig(vocab=30))").model.tokens.num_embeddings == 30
    assert "Did you mean width" in str(folder.refusal(arguments=["config.widht=5"]))
    assert "Did you mean config.width" in str(folder.refusal(arguments=["width=5"]))


def test_a_config_with_no_class_is_asked_for_by_field(folder):
    folder.write("class Net(nn.Linear):\n    def __init__(self, args):\n        super().__init__(args.a, args.b)")
    assert [blank.name for blank in folder.refusal().question.blanks] == ["args.a", "args.b"]
    assert folder.load(arguments=["args.a=2", "args.b=3"]).model.weight.shape == (3, 2)


def test_several_models_give_a_picker(folder):
    folder.write(TWO)
    refusal = folder.refusal()
    assert refusal.question.targets == ["net.py:Net", "net.py:Critic"]
    assert "tdebug net.py:Critic" in str(refusal)
    assert folder.load(refusal.question.targets[1]).model.out_features == 1
    assert "Did you mean Critic" in str(folder.refusal("net.py:Critik"))


def test_the_class_that_the_file_calls_is_preferred(folder):
    folder.write(TWO + "def test():\n    Critic()")
    assert type(folder.load().model).__name__ == "Critic"


def test_the_form_is_filled_from_a_neighbour(folder):
    folder.write(
        "class Net(nn.Linear):\n    def __init__(self, bands, classes):\n        super().__init__(bands, classes)"
    )
    folder.write("parser.add_argument('--classes', default=9)\nNet(4, classes=args.classes)", "train.py")
    refusal = folder.refusal()
    assert [(b.flag, b.name, b.suggestion) for b in refusal.question.blanks] == [
        ("-a", "bands", "4"),
        ("-a", "classes", "9"),
    ]
    assert "tdebug net.py -a bands=4 -a classes=9" in str(refusal)


def test_a_word_is_a_string_unless_the_file_defines_it(folder):
    folder.write("""
        class Net(nn.Identity):
            def __init__(self, **settings):
                super().__init__()
                self.settings = settings
        """)
    model = folder.load(arguments=["a=LSTM", "b=gpt-nano", "c=nn.ReLU", "d=max", "e=[1,2]", "f=-1", "g=false"]).model
    assert list(model.settings.values()) == ["LSTM", "gpt-nano", nn.ReLU, "max", [1, 2], -1, False]


def test_a_plain_function_gets_inputs_with_gradients(folder):
    folder.write("def spiral(radius, offset):\n    return (radius.cos() + offset).sum()")
    for loaded in (folder.load("net.py:spiral", inputs=["3:f32", "3"]), folder.load()):
        assert loaded.model(*loaded.args).requires_grad
        assert loaded.line == 3


def test_modules_by_dotted_name(folder):
    folder.write("NET", "pack/net.py")
    assert type(folder.load("pack.net:Net").model).__name__ == "Net"
    assert folder.load("torch.nn:Linear", arguments=["in_features=2", "out_features=5"]).args[0].shape == (2, 2)
    assert "-a in_features=" in str(folder.refusal("torch.nn:Linear"))
    assert "Did you mean Linear" in str(folder.refusal("torch.nn:Linaer"))


@pytest.mark.parametrize(
    "source",
    [
        "class Giant(nn.Sequential):\n    def __init__(self, n=2**17):\n"
        "        super().__init__(*(nn.Linear(n, n) for _ in range(64)))",
        "model = nn.Sequential(*(nn.Linear(2**17, 2**17) for _ in range(64)))\nexample_inputs = torch.ones(1)",
    ],
)
def test_a_giant_is_sized_and_refused(folder, source):
    folder.write(source)
    assert f"{64 * (2**34 + 2**17):,} parameters" in str(folder.refusal())


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ("NET", {"target": "nett.py"}, ["No such file", "Did you mean net.py"]),
        ("NET", {"arguments": ["widht=2"]}, ["Did you mean width"]),
        ("NET", {"arguments": ["width"]}, ["NAME=VALUE"]),
        ("NET", {"target": "net.py:Net("}, ["Cannot read"]),
        ("NET", {"dtype": "i64"}, ["--dtype i64"]),
        ("NET", {"device": "abacus"}, ["--device abacus"]),
        ("NET", {"loss": "out.sum("}, ["--loss", "SyntaxError"]),
        ("NET", {"setup": ["model.nope()"]}, ["--setup", "nope"]),
        ("x = 1", {}, ["Found no nn.Module"]),
        ("model = 3", {}, ["of type int"]),
        ("def f(:", {}, ["SyntaxError", "net.py:3", "def f(:"]),
        ("example_inputs = 1 / 0", {}, ["ZeroDivisionError", "net.py:3", "example_inputs = 1 / 0"]),
        ("import sys\nsys.exit(3)\nexample_inputs = 1", {}, ["SystemExit", "net.py:4"]),
        ("class A(nn.Module):\n    def __init__(self):\n        {}['k']", {}, ["KeyError", "net.py:5"]),
    ],
)
def test_refusals_name_the_cause(folder, source, options, words):
    folder.write(source)
    message = str(folder.refusal(**options))
    assert [word for word in words if word not in message] == []


def test_the_command_line_survives_a_shell():
    options = LoadOptions(target="my net.py", inputs=["py:f(1)"], loss="-out.sum()", mode="eval", seed=3)
    words = ["tdebug", "my net.py", "-i", "py:f(1)", "--loss=-out.sum()", "--seed", "3", "--eval"]
    assert shlex.split(command_line(options)) == words


def test_a_model_that_main_fills_in(folder):
    folder.write("NET\nmodel = None\ndef main():\n    global model\n    model = Net(6, 7)\nmain()")
    assert folder.load().model.head.out_features == 7


def test_example_inputs_are_for_the_main_model_only(folder):
    folder.write(TWO + "net = Net()\nexample_inputs = torch.ones(5, 99)")
    assert folder.load().args[0].shape == folder.load("net.py:Net").args[0].shape == (5, 99)
    assert folder.load("net.py:Critic").args[0].shape == (2, 3)


@pytest.mark.parametrize(
    ("value", "arguments", "width"),
    [("Config(5)", [], 5), ("Config(5)", ["config.width=7"], 7), ("Config(int(open('absent').read()))", [], 3)],
)
def test_the_files_own_config_is_used(folder, value, arguments, width):
    folder.write(f"""
        class Config:
            def __init__(self, width=3): self.width = width

        config = {value}

        class Wide(nn.Linear):
            def __init__(self, config): super().__init__(config.width, 2)
    """)
    loaded = folder.load(arguments=arguments)
    assert loaded.model.in_features == width and ("the file's config" in " ".join(loaded.notes)) == (width != 3)
