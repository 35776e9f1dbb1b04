"""ProMix, against its recipe written out."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import close, step_of
from test_label_correction import STILL, epoch_losses, mix_with_the_previous_row
from test_mixmatch import identity
from torch import nn

import lightning_noisy as ln
from lightning_noisy.parts import fmix_mask, partners_among

MASK = torch.tensor([True, False, False])


def trusted_by(logits, labels):
    """The two smallest losses of each label, and the labels above 0.9."""
    losses = F.cross_entropy(logits, labels, reduction="none")
    rank = ((losses[:, None] > losses) & (labels[:, None] == labels)).sum(1)
    return (rank < 2) | (losses.neg().exp() > 0.9)


@torch.no_grad()
def written_out(network, spare, x, given, trusted, bias, ramp, guess_weight):
    shift, own, targets = 0.8 * bias.log(), x[trusted], given[trusted]
    # The last row is trusted, so the fixed permutation takes each trusted row to the one before it.
    other, others = own.roll(1, 0), targets.roll(1, 0)
    views = [
        (1, own, targets),
        (ramp, 0.5 * own, targets),
        (ramp, 0.7 * own + 0.3 * other, 0.7 * targets + 0.3 * others),
        (ramp, other.where(MASK, own), (2 * targets + others) / 3),
    ]
    loss = sum(w * F.cross_entropy(head(view) + shift[0], y) for w, view, y in views for head in (network, spare))
    rest = x[~trusted]
    guess = (2 * (network(rest) - shift[1])).softmax(1)
    weak, strong = (F.cross_entropy(spare(view) + shift[1], guess) for view in (rest, 0.5 * rest))
    return loss + guess_weight * (weak + ramp * strong)


def test_promix_follows_its_recipe_written_out(monkeypatch):
    alphas = mix_with_the_previous_row(monkeypatch)
    monkeypatch.setattr("lightning_noisy.modules._promix.fmix_mask", lambda *_: (MASK, 1 / 3))
    predicted, labels = torch.tensor([[1, 2, 0, 0, 2, 1, 1, 1, 0, 0, 0, 0], [0, 1, 2, 2, 2, 1, 1, 1, 0, 0, 0, 0]])
    sureness = torch.tensor([6, 1, 1, 2, 1, 1, 1.5, 2, 4, 4.5, 5, 5.5])
    x = (sureness[:, None] * F.one_hot(predicted) + 0.1 * torch.rand(12, 3)).double()
    networks = [identity(), identity()]
    networks[1].weight.data[1, 1] = 2
    options = {"confidence": 0.9, "warmup_epochs": 1, "ramp_epochs": 2, "relabel_share": 0.2, "optimizer": STILL}
    module = ln.ProMixModule(*networks, 3, augment=lambda inputs: 0.5 * inputs, **options)
    seen = epoch_losses(module, labels, epochs=5, inputs=x)

    expected = torch.zeros(5, dtype=torch.float64)
    for network, spare in zip(networks, module.spare_heads, strict=True):
        logits, bias = network(x).detach(), torch.full((2, 3), 1 / 3)
        expected[0] += F.cross_entropy(logits, labels)
        for epoch, ramp, guess_weight in ((1, 0.5, 0.025), (2, 1, 0.05), (3, 1, 0.075), (4, 1, 0)):
            trusted, given = trusted_by(logits, labels), F.one_hot(labels).double()
            assert not trusted[0]
            if epoch == 4:
                # Both networks are sure that the first row is of class 1.
                trusted[0], given[0] = True, torch.eye(3)[1]
            expected[epoch] += written_out(network, spare, x, given, trusted, bias, ramp, guess_weight)
            bias = (bias + torch.stack([logits.softmax(1)[side].mean(0) for side in (trusted, ~trusted)])) / 2
    close(seen, expected, 1e-4)
    assert set(alphas) == {4}


def test_relabelling_needs_both_networks_and_fills_nine_tenths_of_a_batch_at_most():
    module = ln.ProMixModule(nn.Linear(1, 2), None, 2)
    module._relabels, module._bias = True, torch.full((2, 2, 2), 0.5)
    module.selected._stored = (torch.arange(21) < 14)[:, None].repeat(1, 2)
    first, second = (F.pad(torch.arange(20.0)[:, None], (1, 0)) for _ in range(2))
    second[19] *= -1
    step = step_of(first, torch.zeros(20, dtype=torch.long))
    step.networks = (step.with_logits(first), step.with_logits(second))
    trusted, targets = module._trust(step, 0)
    assert trusted.sum() == 18 and not trusted[19] and trusted[:14].all()
    assert torch.equal(targets.argmax(1).bool(), trusted & (torch.arange(20) >= 14))


def test_partners_are_drawn_among_the_chosen_rows():
    chosen = torch.rand(50) < 0.5
    partners, rows = partners_among(np.random.default_rng(0), chosen), torch.arange(50)
    assert torch.equal(partners[chosen].sort().values, rows[chosen]) and torch.equal(partners[~chosen], rows[~chosen])
    assert (partners != rows)[chosen].float().mean() > 0.8


def test_an_fmix_mask_is_a_few_blobs_of_any_area():
    masks, areas = zip(
        *(fmix_mask(np.random.default_rng(seed), torch.empty(1, 3, 32, 24)) for seed in range(50)), strict=True
    )
    masks = torch.stack(masks)
    close(masks.float().mean((1, 2)), areas)
    assert min(areas) < 0.1 and max(areas) > 0.9
    assert (masks[:, 1:] != masks[:, :-1]).float().mean() < 0.08


def test_a_network_with_no_linear_head_is_refused():
    with pytest.raises(ValueError, match="Conv1d has no linear layer with 3 outputs"):
        ln.ProMixModule(nn.Conv1d(1, 3, 1), None, 3)
