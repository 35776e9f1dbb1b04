"""The margin losses, their corrections, the estimate of the two rates, and BinaryNoisyClassifier."""

import pytest
import torch
from helpers import close, trainer
from test_label_correction import Scripted, epoch_losses, two_classes
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_noisy as ln
from lightning_noisy.estimation._flip_rates import count_scores, estimate_flip_rates
from lightning_noisy.losses import (
    binary_reweighted_loss,
    cost_weighted_loss,
    margin_loss,
    non_negative_risk,
    unbiased_loss,
)
from lightning_noisy.networks import MLP
from lightning_noisy.noise import corrupt_multilabel

AT_HALF = {
    "least-squares": 0.25,
    "modified-least-squares": 0.25,
    "hinge": 0.5,
    "exponential": 0.606531,
    "logistic": 0.474077,
    "zero-one": 0,
}
HALF, BOTH = torch.tensor([0.5, 0.5], dtype=torch.float64), torch.tensor([1, 0])
PU = "positive-unlabelled"


@pytest.mark.parametrize("loss", AT_HALF)
def test_margin_losses(loss):
    scores = torch.tensor([0.5, -0.5, -0.5, -1e4])
    close(margin_loss(scores, torch.tensor([1, 0, -1, -100]), loss=loss), [AT_HALF[loss]] * 3 + [0])
    assert margin_loss(scores.half(), torch.ones(4), loss=loss).isfinite().all()


def test_the_two_least_squares_differ_past_the_margin_and_a_tie_predicts_a_positive():
    close(margin_loss(6 * HALF, BOTH, loss="least-squares"), [4, 16])
    close(margin_loss(6 * HALF, BOTH, loss="modified-least-squares"), [0, 16])
    close(margin_loss(0 * HALF, BOTH, loss="zero-one"), [0, 1])


def test_worked_corrections():
    close(unbiased_loss(HALF, BOTH, 0.3, 0.1), [0.224077, 1.057410])
    close(cost_weighted_loss(HALF, BOTH, 0.3, 0.1), [0.284446, 0.389631])
    close(cost_weighted_loss(HALF, BOTH, alpha=0.4), [0.284446, 0.389631])
    # Scores that follow the labels this closely make both classes' parts negative.
    close(non_negative_risk(torch.tensor([0.5, -5]), BOTH, 0.3, 0.1), 0)
    close(non_negative_risk(HALF, BOTH, 0.3, 0.1), (0.224077 + 1.057410) / 2)


@pytest.mark.parametrize("loss", [*AT_HALF, lambda margin: (-margin).sigmoid()])
def test_the_corrected_losses_are_unbiased_for_any_valid_rates(loss):
    positive, negative, _ = torch.distributions.Dirichlet(torch.ones(3).double()).sample((2000,)).T
    scores, clean = 2 * torch.randn(2000).double(), torch.rand(2000).double()
    yes, no = torch.ones(2000), torch.zeros(2000)

    def expectation(chance, function, *rates, **options):
        losses = [function(scores, label, *rates, loss=loss, **options) for label in (yes, no)]
        return chance * losses[0] + (1 - chance) * losses[1]

    for truth in (yes, no, clean):
        noisy, risk = negative + (1 - positive - negative) * truth, expectation(truth, margin_loss)
        close(expectation(noisy, unbiased_loss, positive, negative), risk)
        close(expectation(noisy, binary_reweighted_loss, positive, negative, noisy_probs=noisy), risk)
        # Costs keep only the sign: the clean risk's preference between a score and its opposite.
        if loss == "zero-one":
            costs = expectation(noisy, cost_weighted_loss, positive, negative)
            opposite = cost_weighted_loss(-scores, yes, positive, negative, loss=loss) * noisy
            opposite += cost_weighted_loss(-scores, no, positive, negative, loss=loss) * (1 - noisy)
            assert torch.equal(costs < opposite, risk < 0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: unbiased_loss(HALF, BOTH, 0.6, 0.4), "sum to less than 1"),
        (lambda: margin_loss(HALF[:, None], BOTH), "same shape"),
        (lambda: margin_loss(HALF, BOTH, loss="square"), "loss must be one of"),
        (lambda: cost_weighted_loss(HALF, BOTH, 0.1, alpha=0.4), "either it or them"),
        (lambda: cost_weighted_loss(HALF, BOTH, alpha=1), "alpha must be above 0"),
    ],
)
def test_bad_arguments_of_the_losses(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("rates", [(0.0, 0.0), (0.35, 0.1), (0.7, 0.0)])
def test_rates_are_recovered_from_overlapping_scores_in_any_monotone_form(rates):
    clean = (torch.rand(20_000, 1) < 0.4).long()
    scores, noisy = 2.5 * clean + torch.randn(clean.shape), corrupt_multilabel(clean, *rates, seed=7)
    for form in (scores, (scores / 2).exp() - 3):
        counts = count_scores(form, noisy == 1, noisy >= 0)
        estimate, _ = estimate_flip_rates(counts, torch.full((2, 1), torch.nan), equal=False, per_label=False)
        close(estimate[:, 0], rates, 0.035)


def line(size, prior=0.5):
    """One feature, whose clean log-odds are 3x plus those of the prior."""
    clean = (torch.rand(size) < prior).long()
    return (3 * clean - 1.5 + torch.randn(size))[:, None], clean


def flip(clean, *rates):
    return corrupt_multilabel(clean[:, None], *rates, seed=7)[:, 0]


def batches(x, y, size=1000):
    """A loader that reads each batch in one go."""
    data = TensorDataset(x, y)
    data.__getitems__ = lambda rows: (x[rows], y[rows])
    return DataLoader(data, size, shuffle=True, collate_fn=lambda batch: batch)


def fit_line(x, y, epochs=12, **options):
    model = nn.Linear(1, 1)
    nn.init.ones_(model.weight), nn.init.zeros_(model.bias)
    # Costs give the clean sign only to a model that can bend as the noisy log-odds do.
    model = MLP(1, 1, hidden=16) if options.get("correction") == "costs" else model
    module = ln.BinaryNoisyClassifier(model, optimizer=lambda own: torch.optim.Adam(own, 0.05), **options)
    trainer(max_epochs=epochs).fit(module, batches(x, y))
    return module, 3 - 6 * module(torch.linspace(-3, 3, 600)[:, None]).argmax(1).float().mean().item()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"correction": "costs"},
        {"correction": "unbiased", "non_negative": False},
        {"margin_loss": "hinge"},
        {"margin_loss": "exponential", "correction": "reweighting"},
    ],
    ids=str,
)
def test_every_correction_finds_the_clean_boundary(options):
    x, clean = line(8000)
    _, boundary = fit_line(x, flip(clean, 0.45, 0.05), positive_rate=0.45, negative_rate=0.05, **options)
    assert abs(boundary) < 0.3


@pytest.mark.parametrize(
    ("correction", "expected"),
    [
        ("unbiased", [0.224077, 1.057410]),
        ("costs", [0.284446, 0.389631]),
        # The clean probability of a positive is 0.622459, and that of a label of 1 is 0.473476.
        ("reweighting", [0.622459 / 0.473476 * 0.474077, 0.377541 / 0.526524 * 0.974077]),
    ],
)
def test_the_module_trains_on_the_worked_corrections(correction, expected):
    options = {"positive_rate": 0.3, "negative_rate": 0.1, "correction": correction, "non_negative": False}
    for label, loss in zip(BOTH, expected, strict=True):
        module = ln.BinaryNoisyClassifier(Scripted([two_classes(HALF[:1].neg().sigmoid())]), **options)
        close(epoch_losses(module, label[None]), [loss])


@pytest.mark.filterwarnings("ignore:.*cannot finish")
@pytest.mark.parametrize(("epochs", "share"), [(1, 0.75), (2, 1)])
def test_a_quarter_of_the_examples_is_not_trained_on_while_rates_are_estimated(epochs, share):
    # Each example has a weight of its own.
    network = nn.Linear(100, 1, bias=False)
    nn.init.zeros_(network.weight)
    module = ln.BinaryNoisyClassifier(network, estimation_epochs=1, non_negative=False)
    trainer(max_epochs=epochs).fit(module, batches(torch.eye(100), torch.arange(100) % 2))
    close((network.weight != 0).float().mean(), share, 0.02)


def test_without_correction_the_boundary_is_far_off():
    x, clean = line(8000)
    assert fit_line(x, flip(clean, 0.45, 0.05), positive_rate=0, negative_rate=0)[1] > 1


@pytest.mark.parametrize(
    ("noise", "rates"), [("class-conditional", (0.4, 0.1)), ("random", (0.25, 0.25)), (PU, (0.6, 0))]
)
def test_the_rates_and_the_prior_are_estimated(noise, rates):
    x, clean = line(12_000)
    module, boundary = fit_line(x, flip(clean, *rates), epochs=8, noise=noise)
    close(module.transition_matrix, [[1 - rates[1], rates[1]], [rates[0], 1 - rates[0]]], 0.05)
    close([module.class_prior, boundary / 5], [0.5, 0], 0.06)
    assert noise != "random" or module.positive_rate == module.negative_rate
    assert noise != PU or module.negative_rate == 0


@pytest.mark.parametrize("options", [{"class_prior": 0.2}, {"class_prior": 0.2, "correction": "costs"}, {}], ids=str)
@pytest.mark.parametrize("separate_sets", [False, True])
def test_positive_unlabelled_data_gives_the_populations_boundary(separate_sets, options):
    x, clean = line(8000, prior=0.2)
    y = flip(clean, 0.6, 0)
    if separate_sets:
        x, y = torch.cat([x, line(4000, prior=1)[0]]), torch.cat([0 * y, torch.ones(4000).long()])
    module, boundary = fit_line(x, y, noise=PU, separate_sets=separate_sets, **options)
    # log(4) / 3. At the pooled sets' own prior it would be 0.04.
    close(boundary, 0.462, 0.2)
    close([module.class_prior, module.positive_rate], [0.2, 2 / 7 if separate_sets else 0.6], 0.06)


@pytest.mark.slow
def test_the_non_negative_risk_stops_memorisation():
    x, clean = line(2400)
    x = torch.cat([x, torch.randn(2400, 30)], 1)

    def accuracy(non_negative):
        options = {"noise": PU, "positive_rate": 0.6, "non_negative": non_negative}
        module = ln.BinaryNoisyClassifier(MLP(31, 2, 64), optimizer=lambda own: torch.optim.Adam(own, 5e-3), **options)
        trainer(max_epochs=25).fit(module, batches(x[:400], flip(clean[:400], 0.6, 0), 50))
        return (module(x[400:]).argmax(1) == clean[400:]).float().mean()

    assert accuracy(True) > accuracy(False) + 0.1


def test_clean_accuracy_is_estimated_from_noisy_labels_and_rates_survive_a_checkpoint():
    x, clean = line(8000)
    noisy = flip(clean, 0.4, 0.1)
    module, _ = fit_line(x, noisy, epochs=4)
    module.trainer.save_checkpoint("model.ckpt")
    loaded = ln.BinaryNoisyClassifier.load_from_checkpoint("model.ckpt", model=nn.Linear(1, 1), weights_only=True)
    assert loaded.positive_rate == module.positive_rate > 0.3
    (estimate,) = trainer().validate(loaded, batches(x, noisy), verbose=False)
    (truth,) = trainer().test(loaded, batches(x, clean), verbose=False)
    close(truth["test_accuracy"], (loaded(x).argmax(1) == clean).float().mean())
    close(estimate["val_clean_accuracy"], truth["test_accuracy"], 0.06)
    assert estimate["val_accuracy"] < 0.76


@pytest.mark.parametrize("model", [nn.Linear(1, 2), nn.Sequential(nn.Linear(1, 1), nn.Flatten(0))], ids=["two", "flat"])
@pytest.mark.parametrize("form", [torch.Tensor.bool, lambda y: y.float()[:, None]], ids=["bool", "float column"])
def test_any_usual_form_of_network_and_label_works_with_the_audit(model, form):
    x, clean = line(41)
    module, audit = ln.BinaryNoisyClassifier(model), ln.LabelAuditCallback()
    trainer(audit).fit(module, batches(x, form(clean), 8))
    assert module(x).shape == (41, 2)
    assert torch.equal(audit.result.labels, clean)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1, -1, 1, -1], "convert labels of ±1"),
        ([1, 0.3, 1, 0], "a fraction"),
        ([2, 0, 1, 0], "contain 2"),
        ([1, 0, 1, 2], "1 training labels are not 0, 1 or -100"),
    ],
)
def test_other_labels_are_refused(labels, message):
    data = DataLoader(TensorDataset(torch.randn(4, 1), torch.tensor(labels)), 2)
    with pytest.raises(ValueError, match=message):
        trainer().fit(ln.BinaryNoisyClassifier(nn.Linear(1, 1)), data)


def test_a_prior_below_the_labelled_share_is_reported():
    with pytest.warns(UserWarning, match="class_prior is only 0.1"):
        fit_line(*line(100), epochs=1, noise=PU, class_prior=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_classes": 3}, "num_classes must be 2"),
        ({"positive_rate": 0.6, "negative_rate": 0.5}, "must be below 1"),
        ({"positive_rate": 30}, "pass 0.3"),
        ({"positive_rate": "guess"}, "'auto' or a number"),
        ({"noise": "random", "positive_rate": 0.1, "negative_rate": 0.2}, "Random noise has one rate"),
        ({"noise": PU, "negative_rate": 0.1}, "Leave negative_rate unset"),
        ({"noise": PU, "class_prior": 0.3, "positive_rate": 0.5}, "either a class_prior"),
        ({"class_prior": 0.3}, "pass noise='positive-unlabelled'"),
        ({"margin_loss": "zero-one"}, "margin_loss must be one of"),
        ({"loss": nn.CrossEntropyLoss()}, "margin_loss="),
    ],
)
def test_bad_arguments_of_the_module(options, message):
    with pytest.raises(ValueError, match=message):
        ln.BinaryNoisyClassifier(nn.Linear(1, 1), **options)
