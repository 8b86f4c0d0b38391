"""Input specs, input files and guesses."""

import numpy
import pytest
import safetensors.torch
import torch
from PIL import Image

ANYTHING = """
class Any(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
    def forward(self, x, y=None, *, scale=1):
        return x
"""


def model_with(layers, forward, parameters="x"):
    return f"""
import torch.nn.functional as F
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.l = nn.ModuleList([{layers}])
    def forward(self, {parameters}):
        l = self.l
        return {forward}
"""


@pytest.fixture
def made(folder):
    folder.write(ANYTHING)
    return lambda spec, **options: folder.load(inputs=[spec], **options).args[0]


@pytest.mark.parametrize(
    "spec", ["1x3", "1,3", "(1, 3)", "[1,3]", "1 x 3", "1X3", "1×3", "f32[1,3]", "1x3:torch.Float32"]
)
def test_shapes_as_people_type_them(made, spec):
    assert torch.equal(made(spec), torch.randn(1, 3, generator=torch.Generator().manual_seed(0)))


def test_dtypes_fills_and_ranges(made):
    assert torch.equal(made("2x2:bf16:ones"), torch.ones(2, 2, dtype=torch.bfloat16))
    assert made("99:long:3..5").unique().tolist() == [3, 4]
    assert made("99:bool").unique().tolist() == [False, True]
    assert -1 <= made("99:-1..1").min() < 0 < made("99:-1..1").max() < 1
    assert made("3:grad").requires_grad and not made("3").requires_grad
    assert torch.equal(made("3", dtype="f64"), made("3").double())
    assert not torch.equal(made("3", seed=1), made("3"))
    assert made("py:model.weight.shape") == (1, 1)


def test_named_scalars(folder):
    folder.write(ANYTHING)
    for text, value in [
        ("0", 0),
        ("3", 3),
        ("0.5", 0.5),
        ("-1e-3", -0.001),
        ("True", True),
        ("None", None),
        ("'a'", "a"),
    ]:
        assert repr(folder.load(inputs=["2", f"scale={text}"]).kwargs) == repr({"scale": value})


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (["5x1xx32"], "5x1xx32"),
        (["2:flaot32"], "Did you mean float32"),
        (["2:i64:grad"], "only floats"),
        (["2:u8:0..999"], "fit"),
        (["2:5..1"], "empty"),
        (["90000x90000x90000"], "GiB"),
        (["2", "scael=1"], "Did you mean scale"),
        (["2", "2", "2"], "too many"),
        (["2", "x=2"], "twice"),
        (["gone.npy"], "No such file"),
        (["py:nope"], "NameError"),
    ],
)
def test_bad_inputs(folder, inputs, words):
    folder.write(ANYTHING)
    assert words in str(folder.refusal(inputs=inputs))


def test_integers_range_over_their_own_embedding(folder):
    folder.write(model_with("nn.Embedding(3, 2), nn.Embedding(7, 2)", "l[1](a.view(-1)) + l[0](b)", "a, b"))
    assert [int(ids.max()) for ids in folder.load(inputs=["500:i64", "500:i64"]).args] == [6, 2]


def test_tensor_files(folder, made):
    x = torch.randn(2, 3)
    numpy.save("x.npy", x.double().numpy())
    numpy.savez("named.npz", x=x.numpy())
    numpy.savez("plain.npz", x.numpy())
    torch.save((x, x), "x.pt")
    safetensors.torch.save_file({"x": x}, "x.safetensors")
    for name in ("x.npy", "plain.npz", "x.pt"):
        torch.testing.assert_close(made(name), x)
    for name in ("named.npz", "x.safetensors"):
        assert torch.equal(folder.load(inputs=[name]).kwargs["x"], x)
    numpy.save("objects.npy", numpy.array([{}]))
    assert "could run code" in str(folder.refusal(inputs=["objects.npy"]))


@pytest.mark.parametrize(
    ("mode", "colour", "pixel"),
    [
        ("L", 51, [0.2]),
        ("RGBA", (255, 0, 51, 9), [1, 0, 0.2]),
        ("P", (255, 0, 51), [1, 0, 0.2]),
        ("I;16", 13107, [0.2]),
    ],
)
def test_images(made, mode, colour, pixel):
    Image.new(mode, (5, 4), colour).save("a.png")
    torch.testing.assert_close(made("a.png"), torch.tensor(pixel).view(1, -1, 1, 1).expand(1, -1, 4, 5))
    assert made("a.png:2x3x8x9").shape == (2, 3, 8, 9)


def test_a_photo_is_turned_upright(made):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (5, 4)).save("a.jpg", exif=exif)
    assert made("a.jpg").shape == (1, 3, 5, 4)


@pytest.mark.parametrize(
    ("layers", "forward", "parameters", "shapes"),
    [
        ("nn.Linear(7, 2), nn.BatchNorm1d(2)", "l[1](l[0](x))", "x", [(2, 7)]),
        ("nn.Linear(3, 2), nn.Linear(7, 3)", "l[0](l[1](x))", "x", [(2, 7)]),
        ("nn.Conv2d(1, 2, 5), nn.Linear(2 * 46 * 46, 2)", "l[1](l[0](x).flatten(1))", "x", [(2, 1, 50, 50)]),
        ("nn.Conv2d(1, 4, 1), nn.Linear(4 * 16 * 16, 3)", "l[1](l[0](x).view(-1, 1024))", "x", [(2, 1, 16, 16)]),
        ("nn.Conv1d(4, 2, 3), nn.Linear(370, 2)", "l[1](l[0](x).flatten(1))", "x", [(2, 4, 187)]),
        ("nn.Conv3d(2, 2, 3)", "l[0](x)", "x", [(2, 2, 16, 16, 16)]),
        ("nn.LazyConv2d(2, 3)", "l[0](x)", "x", [(2, 3, 32, 32)]),
        ("nn.LSTM(5, 3, batch_first=True)", "l[0](x)[0][:, -1, :]", "x", [(2, 8, 5)]),
        ("nn.MultiheadAttention(6, 2)", "l[0](q, k, k)", "q, k", [(2, 8, 6)] * 2),
        ("nn.Conv2d(3, 2, 1), nn.Linear(5, 2)", "l[0](a).mean((2, 3)) + l[1](b)", "a, b", [(2, 3, 32, 32), (2, 5)]),
        ("nn.Embedding(9, 2)", "l[0](ids) * mask[..., None]", "ids, mask", [(2, 8)] * 2),
        ("nn.Embedding(9, 2)", "l[0](ids) + l[0](pos.long())", "ids, pos=None", [(2, 8), (8,)]),
        ("nn.utils.spectral_norm(nn.Linear(7, 2))", "l[0](x)", "x", [(2, 7)]),
        ("nn.Linear(10, 2)", "l[0](torch.cat([state, action], 1))", "state, action", [(2, 5)] * 2),
        ("nn.Linear(3, 2)", "l[0](x.split([3, 4], -1)[0])", "x", [(2, 7)]),
        ("nn.Embedding(9, 4), nn.Linear(24, 2)", "l[1](torch.cat([l[0](labels), z], 1))", "z, labels", [(2, 20), (2,)]),
        ("nn.Conv2d(1, 2, 3)", "l[0](x.unflatten(2, (-1, 4)))", "x", [(2, 1, 1024)]),
        ("nn.Conv2d(8, 2, 1)", "l[0](torch.cat([x, c], 1))", "x, c", [(2, 3, 32, 32), (2, 5, 32, 32)]),
        ("nn.Conv2d(3, 2, 1)", "l[0](x.permute(1, 0, 2, 3, 4)[0])", "x", [(2, 4, 3, 32, 32)]),
        ("nn.Conv2d(7, 2, 1)", "l[0](torch.cat([x, torch.zeros(2, 4, 32, 32)], 1))", "x", [(2, 3, 32, 32)]),
        # Large enough for the stride, unless the size is fixed or the last map is meant to be one position.
        ("nn.Conv2d(3, 2, 32, 32), nn.BatchNorm2d(2)", "l[1](l[0](x))", "x", [(2, 3, 128, 128)]),
        (
            "nn.Conv2d(3, 2, 32, 32), nn.BatchNorm2d(2), nn.Linear(2, 2)",
            "l[2](l[1](l[0](x)).flatten(1))",
            "x",
            [(2, 3, 32, 32)],
        ),
        ("nn.Conv2d(3, 2, 32)", "l[0](x)", "x", [(2, 3, 32, 32)]),
        ("nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2)", "l[1](l[0](x).mean((2, 3), True))", "x", [(2, 3, 32, 32)]),
    ],
)
def test_guesses(folder, layers, forward, parameters, shapes):
    folder.write(model_with(layers, forward, parameters))
    loaded = folder.load()
    assert [x.shape for x in loaded.args] == shapes
    assert loaded.guessed_inputs and "Guessed" in loaded.notes[-1]
    loaded.model(*loaded.args)


def test_guessing_has_no_side_effects(folder, capsys):
    layers = "nn.Linear(7, 2), nn.BatchNorm1d(2), nn.Dropout()"
    folder.write(model_with(layers, "print('ran') or l[2](l[1](l[0](x)))"))
    guessed, state = folder.load(), torch.get_rng_state()
    given = folder.load(inputs=["2x7"])
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(guessed.args[0], given.args[0])
    torch.testing.assert_close(guessed.model.state_dict(), given.model.state_dict(), rtol=0, atol=0)
    assert capsys.readouterr().out == ""


def test_a_failed_guess_is_a_question_and_not_the_users_bug(folder):
    folder.write(model_with("nn.Linear(7, 2)", "l[0](batch['rows'])", "batch"))
    refusal = folder.refusal()
    assert "Could not guess" in str(refusal)
    assert [(blank.flag, blank.name) for blank in refusal.question.blanks] == [("-i", "batch")]
    assert refusal.question.blanks[0].suggestion == ""


def test_a_guess_that_passed_the_first_layer_is_offered(folder):
    folder.write(model_with("nn.Linear(7, 2), nn.Linear(3, 2)", "l[1](l[0](x.flatten(1)))"))
    assert folder.refusal().question.blanks[0].suggestion == "2x7"


def test_floats_tokens_and_lengths_are_guessed_together(folder):
    steps = "torch.cat([vector[:, None], l[0](tokens)], 1)"
    forward = f"l[1](nn.utils.rnn.pack_padded_sequence({steps}, lengths, batch_first=True))[0].data"
    folder.write(model_with("nn.Embedding(50, 16), nn.LSTM(16, 16)", forward, "vector, tokens, lengths"))
    vector, tokens, lengths = folder.load().args
    assert (vector.shape, vector.dtype) == ((2, 16), torch.float32)
    assert (tokens.shape, tokens.dtype, lengths.tolist()) == ((2, 8), torch.int64, [8, 8])


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("maks=2x7", "no input maks: it goes into **rest, and no tensor operation uses it. Did you mean mask?"),
        ("scale=2", "no input scale: it goes into **rest, and it may be ignored."),
        ("shift=2x7", None),
        ("mask=2x7", None),
    ],
)
def test_a_name_that_kwargs_swallows_gets_a_note(folder, given, words):
    folder.write(model_with("nn.Linear(7, 2)", "l[0](x + rest.get('shift', 0))", "x, mask=None, **rest"))
    assert folder.load(inputs=["2x7", given]).notes == ([f"Net has {words}"] if words else [])


def test_the_files_own_call_gives_the_input(folder):
    folder.write("NET\nif __name__ == '__main__':\n    x = torch.ones(5, 6)\n    net = Net()\n    print(net(x))")
    loaded = folder.load()
    assert torch.equal(loaded.args[0], torch.ones(5, 6)) and not loaded.guessed_inputs
    assert folder.load(arguments=["width=2"]).args[0].shape == (2, 2)


def test_a_call_on_real_data_is_not_followed(folder):
    folder.write("NET\ndef fetch():\n    raise SystemError\nnet = Net()\nx = fetch()\nnet(x)")
    loaded = folder.load()
    assert loaded.guessed_inputs and not any("SystemError" in note for note in loaded.notes)


def test_example_input_array(folder):
    folder.write("NET\nNet.example_input_array = torch.ones(9, 6)")
    assert folder.load().args[0].shape == (9, 6)


def test_a_named_input_amends_the_example(folder):
    folder.write(ANYTHING + "model = Any()\nexample_inputs = torch.ones(9)")
    loaded = folder.load(inputs=["scale=2"])
    assert (loaded.args[0].shape, loaded.kwargs) == ((9,), {"scale": 2})


def test_a_size_that_the_model_asks_for_is_tried(folder):
    folder.write("""
        class Net(nn.Sequential):
            def __init__(self):
                super().__init__(nn.Conv2d(3, 2, 1))
            def forward(self, x):
                assert x.shape[-1] == 71, "pictures must be 71 wide"
                return self[0](x)
        """)
    assert folder.load().args[0].shape == (2, 3, 71, 71)
