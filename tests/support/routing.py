"""Routing on plain transformers, with none of the product's code."""

import numpy as np
import torch

from tests.support.training import scored_samples


def rows_of(sample):
    routed = sample.routed_experts
    return np.frombuffer(routed.ids, "<i4").reshape(-1, routed.layers, routed.experts_per_token)


def reroute(sample, first_row):
    """The same tokens with other experts, as another version of the weights might choose."""
    rows = rows_of(sample).copy()
    rows[first_row:] = (rows[first_row:] + 1) % 4
    sample.routed_experts.ids = rows.tobytes()


def watch_experts(model):
    """For each routed layer, a list that gets the ids which its experts are given in each pass."""
    layers = []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            layers.append(seen := [])
            module.register_forward_pre_hook(lambda _, args, seen=seen: seen.append(args[1]))
    return layers


def as_rows(layers):
    return torch.stack([torch.cat(passes) for passes in layers], dim=1).numpy()


@torch.no_grad()
def own_routing(model, token_ids):
    layers = watch_experts(model)
    model(torch.tensor([token_ids]))
    return as_rows(layers)


def with_forced_routing(model, groups):
    """A Mixtral or Qwen3-MoE for the padded batch that `naive_logits` makes of these groups."""
    recorded = [rows_of(sample) for _, sample in scored_samples(groups)]
    length = max(map(len, recorded)) + 1
    padded = [np.pad(rows, [(0, length - len(rows)), (0, 0), (0, 0)], "edge") for rows in recorded]
    all_ids = torch.from_numpy(np.concatenate(padded)).long()
    normalises = model.config.model_type == "mixtral" or model.config.norm_topk_prob

    for layer, ids in zip(model.model.layers, all_ids.unbind(1), strict=True):

        def route(hidden, gate=layer.mlp.gate, ids=ids):
            logits = hidden @ gate.weight.T
            weights = logits.softmax(-1).gather(1, ids)
            return logits, weights / weights.sum(-1, keepdim=True) if normalises else weights, ids

        layer.mlp.gate.forward = route
    return model
