"""Models to step through. A test finds a line by the comment at its end."""

import sys
from pathlib import Path

import torch
from torch import nn


def line(mark):
    (number,) = [n for n, text in enumerate(Path(__file__).read_text().split("\n"), 1) if text.endswith(f"# {mark}")]
    return number


def at(mark):
    return f"programs.py:{line(mark)}"


def split(tensor, heads):
    batch, length, width = tensor.shape  # unpack
    return tensor.view(batch, length, heads, width // heads).transpose(1, 2)  # view


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.heads = nn.Linear(12, 36), 3

    def forward(self, x):  # def
        """Self-attention."""  # docstring
        batch, length, width = x.shape  # sizes
        q, k, v = self.qkv(x).chunk(3, dim=-1)  # qkv
        q = split(q, self.heads)  # q
        k, v = split(k, self.heads), split(v, self.heads)  # kv
        scale = (width // self.heads) ** -0.5  # scale
        scores = q @ k.mT * scale  # scores
        scores = scores.softmax(  # long
            dim=-1,  # continued
        )
        keep = scores > 0.1  # mask
        x = (scores * keep) @ v  # mix
        return x.transpose(1, 2).reshape(batch, length, width)  # merge


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(12), Attention()

    def forward(self, hidden):
        scale = 7  # own scale
        mixed = self.attention(self.norm(hidden))  # attend
        return hidden + mixed / scale  # add


def loss_of(output):
    squares = output.square()  # squares
    return squares.mean()  # mean


class Layer:
    def __init__(self, keys):
        self.keys, self.values = keys, keys + 1


class Cache:
    def __init__(self):
        self.layers, self.seen = [], 0


def decode(x):
    cache, base = Cache(), x.clone()
    row = base[0]
    for index in range(3):  # for
        with torch.no_grad():  # with
            cache.layers.append(Layer(x * index))  # append
        if index == 1:
            extra = x + 100  # branch
        x = x + 1  # step
    row.mul_(2)  # write
    del extra
    return x + base  # result


def guessing(x, table, halve):
    y = halve(x)  # hidden op
    size = table["size"]() + 1  # no op after all
    return y * size


def train(model, steps, log):
    optimizer, secret = torch.optim.SGD(model.parameters(), 0.1), "hunter2"
    for step in range(10, 10 + steps):  # loop
        batch = torch.randn(2, 5, 12)  # batch
        loss = loss_of(model(batch))  # loss
        optimizer.zero_grad()  # zero
        loss.backward()  # backward
        optimizer.step()  # update
        log.append((step, loss.item(), sys.gettrace(), len(secret)))  # log
