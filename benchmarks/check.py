"""`check` on GPT-2 small with labels and padding, as a multiple of a plain forward and backward pass."""

import statistics
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import tdebug

ROUNDS = 5


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main():
    model, ids = GPT2LMHeadModel(GPT2Config()), torch.randint(1000, (2, 128))
    mask = (torch.arange(128) < torch.tensor([[128], [100]])).long()
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}

    def plain():
        model.zero_grad()
        model(**inputs).loss.backward()

    def check():
        report = tdebug.check(model, (), inputs)
        assert report.ok and not report.skipped, report

    ratios = [seconds(check) / seconds(plain) for _ in range(ROUNDS + 1)][1:]
    print(f"check: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
