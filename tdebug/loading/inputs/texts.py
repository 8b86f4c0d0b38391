"""Turns sentences into a model's inputs."""

import ast
import copy
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from tdebug.loading.errors import user_code
from tdebug.loading.signatures import forward_signature, name_of
from tdebug.loading.source import syntax
from tdebug.loading.source.model_file import ModelFile
from tdebug.protocol.options import LoadOptions, Refusal
from tdebug.recording.labels import tokenizer_among

_POSITION_TABLE = re.compile(r"(^|[._])(wpe|pos(itions?|itional)?(_?emb\w*)?)(\.weight)?$", re.IGNORECASE)


def pretrained(loader: str, name: str) -> Any:
    if importlib.util.find_spec("transformers") is None:
        raise Refusal(f"That needs Transformers. Install it with: {sys.executable} -m pip install transformers")
    with user_code(f"Loading {name} with {loader}"):
        kind = getattr(importlib.import_module("transformers"), loader)
        return kind.from_pretrained(os.path.expanduser(name), trust_remote_code=False)


def find_tokenizer(options: LoadOptions, model: Any, model_file: ModelFile | None) -> Any:
    """None if there is none, and no sentence needs one."""
    is_needed = any(re.match(r"(\w+=)?text:", text) for text in options.inputs)
    if options.tokenizer:
        own = model_file.namespace.get(options.tokenizer) if model_file else None
        return pretrained("AutoTokenizer", options.tokenizer) if own is None else own
    if options.target.startswith("hf:") and (is_needed or getattr(model, "main_input_name", "") == "input_ids"):
        try:
            return pretrained("AutoTokenizer", options.target[3:])
        except Refusal:
            if is_needed:
                raise
    found = tokenizer_among(model_file.namespace) if model_file else None
    if found is None and is_needed and model_file:  # Its line was skipped, as the model does not need it.
        bound = {name for statement in model_file.top.outer for name in syntax.binds(statement.node)}
        for name in sorted(name for name in bound if re.search("tok|^enc$", name, re.IGNORECASE)):
            with user_code(f"Making {name}"):
                expression = ast.parse(name, mode="eval").body
                found = found or tokenizer_among({"tokenizer": model_file.evaluate(model_file.top, expression)})
    if found is None and is_needed:
        raise Refusal("A sentence needs a tokenizer, and the model brings none. Name one with --tokenizer.")
    return found


def encode(tokenizer: Any, texts: list[str], model: Callable[..., Any]) -> dict[str, torch.Tensor]:
    """`input_ids`, `attention_mask`, and whatever else a Transformers tokenizer gives."""
    with user_code("Tokenizing the sentence"):
        if hasattr(tokenizer, "pad_token"):
            if len(texts) > 1 and tokenizer.pad_token is None:
                tokenizer = copy.deepcopy(tokenizer)
                tokenizer.pad_token = tokenizer.eos_token
            found = dict(tokenizer(texts, return_tensors="pt", padding=len(texts) > 1, verbose=False))
        else:
            rows = [torch.as_tensor(getattr(each, "ids", each)).long() for each in map(tokenizer.encode, texts)]
            masks = nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
            found = {"input_ids": nn.utils.rnn.pad_sequence(rows, batch_first=True), "attention_mask": masks}
    if not found["input_ids"].numel():
        raise Refusal("The sentence has no tokens.")
    if isinstance(model, nn.Module):
        _require_fit(found["input_ids"], model)
    return found


def _require_fit(ids: torch.Tensor, model: nn.Module) -> None:
    tables = {name: p for name, p in model.named_parameters() if not nn.parameter.is_lazy(p) and p.dim() > 1}
    limits = [max(table.shape[:-1]) for name, table in tables.items() if _POSITION_TABLE.search(name)]
    if limits and ids.shape[1] > max(limits):
        raise Refusal(f"The sentence has {ids.shape[1]:,} tokens, and {name_of(model)} takes at most {max(limits):,}.")
    rows = [module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)]
    if rows and int(ids.max()) >= max(rows):
        raise Refusal(f"The tokenizer gave token {int(ids.max()):,}, and {name_of(model)} has only {max(rows):,}.")


def as_arguments(encoded: Mapping[str, torch.Tensor], model: Any) -> tuple[list[Any], dict[str, Any]]:
    names, config = forward_signature(model).parameters, getattr(model, "config", None)
    keywords = {name: tensor for name, tensor in encoded.items() if name in names}
    start = getattr(config, "decoder_start_token_id", None)
    if getattr(config, "is_encoder_decoder", False) is True and start is not None:
        keywords["decoder_input_ids"] = torch.full_like(encoded["input_ids"][:, :1], start)
    return [] if "input_ids" in names else [encoded["input_ids"]], keywords
