"""What is asked, and which values are suggested."""

from pathlib import Path

import pytest

from tdebug.protocol.options import LoadOptions, answered, command_line, suggested_values


def suggestions(folder, target="net.py"):
    return {field.name: field.suggestion for field in folder.refusal(target).question.blanks}


def load_as_suggested(folder):
    fields = folder.refusal().question.blanks
    return folder.load(arguments=answered(LoadOptions(target=""), fields, suggested_values(fields)).arguments)


def test_each_choice_of_a_picker_comes_with_its_arguments(folder):
    folder.write("""
        class Actor(nn.Linear):
            def __init__(self, classes): super().__init__(4, classes)
        class Critic(nn.Linear):
            def __init__(self): super().__init__(4, 1)
        """)
    refusal = folder.refusal()
    chosen = [refusal.question.options_for(target, LoadOptions(target="net.py")) for target in refusal.question.targets]
    assert list(map(command_line, chosen)) == ["tdebug net.py:Actor -a classes=10", "tdebug net.py:Critic"]
    assert "tdebug net.py:Actor -a classes=10" in str(refusal)
    assert [folder.load(each.target, arguments=each.arguments).model.out_features for each in chosen] == [10, 1]


def test_a_choice_comes_with_the_globals_that_it_needs(folder):
    folder.write("""
        dataset = str("other")
        if dataset == "cifar":
            channels = 3
        else:
            width = 5
        rows = len(open("ran", "w").name)
        class Maker(nn.Linear):
            def __init__(self): super().__init__(channels, width)
        class Judge(nn.Linear):
            def __init__(self): super().__init__(rows, width)
        maker = Maker()
        judge = Judge()
        """)
    assert "  tdebug net.py:maker --define channels=3\n  tdebug net.py:judge\n" in str(folder.refusal())
    assert not Path("ran").exists()


def test_twins_need_no_picker(folder):
    folder.write("NET\nonline = Net(6, 2)\nlagging = Net(6, 2)\nlagging.load_state_dict(online.state_dict())")
    loaded = folder.load()
    assert loaded.model is loaded.namespace["online"]
    assert "Opened online. The same call also builds lagging." in loaded.notes


@pytest.mark.parametrize("rest", ["a = Net(6, 2)\nb = Net(6, 3)", "n = 2\na = Net(6, n)\nn = 3\nb = Net(6, n)"])
def test_models_that_differ_are_not_twins(folder, rest):
    folder.write("NET\n" + rest)
    assert folder.refusal().question.targets == ["net.py:a", "net.py:b"]


def test_none_is_not_suggested_for_an_int(folder):
    folder.write("""
        class Net(nn.Conv2d):
            def __init__(self, patch: int): super().__init__(3, 8, patch)
        def from_weights(weights):
            patch = weights["patch"].shape[-1] if weights else None
            if not weights:
                patch = None
            return Net(patch)
        """)
    assert suggestions(folder) == {"patch": "4"}


def test_a_value_that_the_constructor_refuses_is_not_suggested(folder):
    folder.write("""
        class Net(nn.MultiheadAttention):
            def __init__(self, width, heads): super().__init__(width, heads)
        """)
    folder.write("Net(30, 7)", "train.py")
    assert suggestions(folder) == {"width": "30", "heads": "2"}
    folder.write(
        "class Net(nn.Module):\n    def __init__(self, width):\n        assert width == 77\n"
        "    @classmethod\n    def from_pretrained(cls, name): ..."
    )
    assert suggestions(folder) == {"width": ""}


def test_a_call_in_the_models_own_folder_is_preferred(folder):
    folder.write(
        "class Net(nn.Linear):\n    def __init__(self, bands, classes):\n        super().__init__(bands, classes)"
    )
    folder.write("Net(4, count())", "train.py")
    folder.write("Net(500, 9)", "other/train.py")
    assert suggestions(folder) == {"bands": "4", "classes": "9"}


def test_a_config_with_sections_is_filled_from_yaml(folder):
    folder.write("""
        class Net(nn.Linear):
            def __init__(self, config):
                super().__init__(config.data.bands, config.model["width"])
                self.place = config.device
        """)
    folder.write("", "small.yml").write_text("device: cuda\ndata:\n  bands: 5\nmodel:\n  width: 7\n")
    assert suggestions(folder) == {"config.data.bands": "5", "config.model.width": "7", "config.device": "cpu"}
    assert load_as_suggested(folder).model.weight.shape == (7, 5)


def test_an_object_that_is_only_read_is_asked_for_by_field(folder):
    folder.write("class Net(nn.Linear):\n    def __init__(self, actions):\n        super().__init__(4, actions.n)")
    assert list(suggestions(folder)) == ["actions.n"]
    assert load_as_suggested(folder).model.out_features == 32


def test_switches_and_modes_get_values_and_what_the_model_sets_is_not_asked_for(folder):
    folder.write("""
        class Net(nn.Linear):
            def __init__(self, args, merge):
                args.radius = 3 if args.small else 4
                super().__init__(args.radius, 1 if merge in ("sum", "mean") else 2)
        """)
    folder.write("parser.add_argument('--small', action='store_true')", "train.py")
    assert suggestions(folder) == {"args.small": "False", "merge": "sum"}
    assert load_as_suggested(folder).model.weight.shape == (1, 4)


def test_one_form_asks_for_every_global(folder):
    folder.write("""
        rows, columns = map(int, open("sizes.txt"))
        class Net(nn.Linear):
            def __init__(self): super().__init__(rows, columns)
        """)
    assert sorted(suggestions(folder)) == ["columns", "rows"]


@pytest.mark.parametrize(
    "imports",
    [
        "from absent_layers import Mixer",
        "from absent_layers import *",
        "try:\n    from absent_layers import Mixer\nexcept ImportError:\n    pass",
        "from parts import *",
    ],
)
@pytest.mark.parametrize(
    "model",
    [
        "class Net(nn.Module):\n    def __init__(self, width=4):\n        Mixer(width)\n"
        "def small(**options):\n    return Net(width=8, **options)",
        "class Net(nn.Module):\n    def __init__(self, width):\n        Mixer(width)",
        "class Net(nn.Module):\n    def forward(self, x):\n        return Mixer(x)",
    ],
)
def test_a_missing_package_is_named_and_nothing_is_asked(folder, imports, model):
    folder.write("from absent_layers import *", "parts.py")
    folder.write(f"{imports}\n{model}")
    for inputs in ([], ["2x4"]):
        refusal = folder.refusal(inputs=inputs)
        assert "No module named 'absent_layers'" in str(refusal)
        assert "NameError" not in str(refusal) and refusal.question is None
