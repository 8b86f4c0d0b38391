"""A NaN from a fully masked softmax row. Press c to stop on the op that made it."""

import torch
from torch import Tensor, nn

PAD = 0


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        query, key, value = self.qkv(x).chunk(3, dim=-1)
        scores = query @ key.mT / query.shape[-1] ** 0.5
        scores = scores.masked_fill(padding[:, None, :], float("-inf"))
        weights = scores.softmax(dim=-1)  # A sentence of nothing but padding leaves no key to attend to.
        return self.out(weights @ value)


class Sentiment(nn.Module):
    def __init__(self, words: int = 32, width: int = 16) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.attention = Attention(width)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        x = self.norm(x + self.attention(x, tokens == PAD))
        return self.head(x.mean(1))


def loss_fn(logits: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits, torch.tensor([1, 0, 1]))


model = Sentiment()
example_inputs = (torch.tensor([[5, 9, 2, 17, 3, 8], [11, 4, 26, PAD, PAD, PAD], [PAD] * 6]),)
