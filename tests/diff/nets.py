"""A small transformer, a port of it with other names and another order of ops, and a residual CNN."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS = 32, 4


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.o(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln1, self.attn, self.ln2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        x = x + self.attn(self.ln1(x))
        return x + self.drop(self.mlp(self.ln2(x)))


class Original(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(3)))
        self.head = nn.Linear(WIDTH, 50)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


class Norm(nn.Module):
    unbiased = False

    def __init__(self):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.zeros(WIDTH))

    def forward(self, h):
        variance = h.var(-1, keepdim=True, unbiased=self.unbiased)
        return self.gain * (variance + 1e-5).rsqrt() * (h - h.mean(-1, keepdim=True)) + self.shift


class Mixer(nn.Module):
    scale = (WIDTH // HEADS) ** -0.5

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, h):
        q, k, v = (layer(h).unflatten(-1, (HEADS, -1)) for layer in (self.query, self.key, self.value))
        scores = torch.einsum("bthd,bshd->bhts", q * self.scale, k)
        future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        weights = scores.masked_fill(future, float("-inf")).softmax(-1)
        return self.out(torch.einsum("bhts,bshd->bthd", weights, v).flatten(2))


class Layer(nn.Module):
    approximate = "none"

    def __init__(self):
        super().__init__()
        self.first, self.mixer, self.second = Norm(), Mixer(), Norm()
        self.up, self.down = nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)

    def forward(self, h):
        h = self.mixer(self.first(h)) + h
        return self.down(F.gelu(self.up(self.second(h)), approximate=self.approximate)) + h


class Port(nn.Module):
    def __init__(self, original=None):
        super().__init__()
        self.table = nn.Embedding(50, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(3))
        self.logits = nn.Linear(WIDTH, 50)
        if original is not None:
            self.load_state_dict(dict(zip(self.state_dict(), original.state_dict().values())))

    def forward(self, ids):
        h = self.table(ids)
        for layer in self.layers:
            h = layer(h)
        return self.logits(h)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1, self.relu = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)
        self.conv2, self.bn2 = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x
        return F.relu(out)


def resnet():
    blocks = [Residual() for _ in range(8)]
    ends = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 1)
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.MaxPool2d(2), *blocks, *ends)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(function):
    """Module "1" applies the function. The weights are the same each time."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), Apply(function), nn.Linear(8, 8))


def tokens():
    return torch.randint(50, (2, 12))


def first(comparison):
    found = comparison.first_divergence
    return found and (found.module, found.phase)
