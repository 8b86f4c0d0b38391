"""The models that the benchmarks time. Each function returns a model and its input."""

import torch
from torch import nn


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        shrink = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shrink) if stride > 1 else None

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x if self.downsample is None else self.downsample(x)
        return self.relu(y)


def resnet():
    """ResNet-18 on 8×3×224×224."""
    layers = [nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for inputs, outputs in ((64, 64), (64, 128), (128, 256), (256, 512)):
        layers += [BasicBlock(inputs, outputs, outputs // inputs), BasicBlock(outputs, outputs, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)), torch.randn(
        8, 3, 224, 224
    )


def gpt2():
    """GPT-2 small on 1×128."""
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(use_cache=False)), torch.randint(50257, (1, 128))


def tiny():
    """500 tiny layers on 8×64: Linear and Tanh by turns."""
    layers = [layer for _ in range(250) for layer in (nn.Linear(64, 64), nn.Tanh())]
    for layer in layers[::2]:  # Gradients that vanished into subnormal numbers would slow the plain run.
        nn.init.orthogonal_(layer.weight, 1.05)
    return nn.Sequential(*layers), torch.randn(8, 64)


def mlp():
    """Three layers on 64×32."""
    layers = nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*layers), torch.randn(64, 32)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, n)) for n in (2, 1)
        )

    def act(self, state, action=None):
        policy = torch.distributions.Categorical(logits=self.actor(state))
        action = policy.sample() if action is None else action
        return action, policy.log_prob(action), self.critic(state).squeeze(-1)


def rl():
    """An actor and a critic, and the states of four environments."""
    return Agent(), torch.randn(4, 4)


def loss_of(output):
    return getattr(output, "logits", output).square().mean()


WORKLOADS = {make.__name__: make for make in (resnet, gpt2, tiny, mlp, rl)}
