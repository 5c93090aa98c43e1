"""What the stand-ins for vendors' kernels compute, written apart from the reference."""

import torch


def attend(q, keys, values, scale, window_left, sinks=None):
    """Causal attention, aligned to the last key.

    `window_left` is how many earlier keys a query sees, or -1 for all.
    """
    group = q.shape[1] // keys.shape[1]
    keys = keys.float().repeat_interleave(group, dim=1)
    values = values.float().repeat_interleave(group, dim=1)

    query_positions = torch.arange(len(keys) - len(q), len(keys))
    distance = query_positions[:, None] - torch.arange(len(keys))
    hidden = distance < 0
    if window_left >= 0:
        hidden |= distance > window_left

    scores = torch.einsum("qhd,khd->hqk", q.float(), keys) * scale
    scores = scores.masked_fill(hidden, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float()[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - total).exp(), values).to(q.dtype)


def rms_norm(x, weight, eps):
    mean_square = x.float().square().mean(-1, keepdim=True)
    return (x.float() * (mean_square + eps).rsqrt() * weight).to(x.dtype)


def rotate(x, cos, sin):
    first, second = x.float().chunk(2, dim=-1)
    return (x.float() * cos + torch.cat([-second, first], dim=-1) * sin).to(x.dtype)


def grouped_matmul(x, weights, counts):
    """`weights` is `[experts, inputs, outputs]`. Rows that no expert counts become NaN."""
    *groups, rest = x.split([*counts.tolist(), len(x) - int(counts.sum())])
    products = [rows.float() @ weight.float() for rows, weight in zip(groups, weights, strict=True)]
    products.append(torch.full((len(rest), weights.shape[2]), torch.nan))
    return torch.cat(products).to(x.dtype)


def widen(codes, scales, offsets, group):
    """In the scales' type. Groups lie along the last axis."""
    groups = torch.arange(codes.shape[-1]) // group
    return (codes.to(scales.dtype) + offsets[..., groups]) * scales[..., groups]


def top_p_filter(logits, p):
    """Drops tokens from the least likely up, so a cut may fall between two that tie."""
    ordered, order = logits.sort(stable=True)
    dropped = ordered.softmax(-1).cumsum(-1) <= 1 - p[:, None]
    dropped[:, -1] = False
    return logits.scatter(1, order, ordered.masked_fill(dropped, -torch.inf))


def top_experts(scores, bias, chosen, groups, chosen_groups, judges):
    """The chosen experts' scores, without the bias, and their int32 numbers."""
    merits = scores + bias
    if groups > 1:
        by_group = merits.unflatten(1, (groups, -1))
        ranks = by_group.topk(judges).values.sum(-1).argsort(descending=True).argsort()
        merits = by_group.masked_fill(ranks[..., None] >= chosen_groups, -torch.inf).flatten(1)
    experts = merits.topk(chosen).indices
    return scores.gather(1, experts), experts.int()


def sort_by_expert(chosen, experts):
    """Each sorted row's token, each choice's sorted row, and each expert's count, in int32."""
    order = chosen.flatten().argsort(stable=True)
    counts = chosen.flatten().bincount(minlength=experts)
    return (order // chosen.shape[1]).int(), order.argsort().int(), counts.int()
