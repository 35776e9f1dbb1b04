"""However a user's module writes its loss over tokens or pixels, the callbacks do the same."""

import pytest
import torch
import torch.nn.functional as F
from helpers import trainer, weights
from positions import CLASSES, WIDTH, Module, draw, fit, flattened, padded, unmarked
from torch import nn
from torch.utils.data import DataLoader

import lightning_noisy as ln
from lightning_noisy.losses import GCELoss
from lightning_noisy.networks import UNet
from lightning_noisy.testing._rewritten import Restates

pytestmark = pytest.mark.filterwarnings("ignore:.*starving")


def sentences(count=24):
    """The second batch or so is as long as it has sentences, or classes."""
    x, true = draw((count, 9))
    lengths = [(3, 8, 9, 2, 5)[row % 5] for row in range(count)]
    return [
        [own[:length] for own, length in zip(side, lengths, strict=True)] for side in (x.double(), unmarked(true, 0.3))
    ]


def pictures(shape=(4, 5), shares=(6, 1, 1)):
    x, true = draw((24, *shape), shares=shares)
    return x.double(), unmarked(true, 0.3)


def outcome(step, x, y, outputs=CLASSES, **options):
    audit = ln.LabelAuditCallback(**options.pop("arguments", {}))
    module = fit(Module(step, outputs).double(), x, y, audit, ln.RobustTrainingCallback(), **options)
    return weights(module), audit.result.scores


def assert_same(first, second):
    torch.testing.assert_close(first[0], second[0], rtol=0, atol=1e-5)
    torch.testing.assert_close(first[1], second[1], rtol=0, atol=1e-4)


def chosen(m, x, y):
    active = y.view(-1) != -100
    return F.cross_entropy(m(x).view(-1, CLASSES)[active], y.view(-1)[active])


def masked(m, x, y):
    losses = F.cross_entropy(m(x).mT, y.clamp_min(0), reduction="none")
    return (losses * (y >= 0)).sum() / (y >= 0).sum()


TOKENS = {
    "transposed": lambda m, x, y: F.cross_entropy(m(x).transpose(1, 2), y),
    "criterion": lambda m, x, y: nn.CrossEntropyLoss()(m(x).view(-1, CLASSES), y.view(-1)),
    "nll": lambda m, x, y: F.nll_loss(m(x).log_softmax(-1).permute(0, 2, 1), y),
    "chosen": chosen,
    "chosen in two dimensions": lambda m, x, y: F.cross_entropy(m(x)[y >= 0], y[y >= 0]),
    "chosen before the network": lambda m, x, y: F.cross_entropy(m(x[y >= 0]), y[y >= 0]),
    "flattened before the network": lambda m, x, y: F.cross_entropy(m(x.flatten(0, 1)), y.flatten()),
    "time first": lambda m, x, y: F.cross_entropy(m(x.transpose(0, 1)).reshape(-1, CLASSES), y.T.reshape(-1)),
    "another ignore_index": lambda m, x, y: F.cross_entropy(m(x).mT, y.where(y >= 0, 255), ignore_index=255),
    "summed": lambda m, x, y: F.cross_entropy(m(x).mT, y, reduction="sum") / (y >= 0).sum(),
    "masked": masked,
}


@pytest.mark.parametrize("name", TOKENS)
def test_a_loss_over_tokens_may_be_written_in_any_way(name):
    data = sentences()
    assert_same(*(outcome(step, *data, size=5, collate=padded) for step in (TOKENS[name], flattened)))


def by_hand(m, x, y):
    return -m.channels(m(x)).log_softmax(1).gather(1, y[:, None]).mean()


class Channels(nn.Module):
    def forward(self, logits):
        return logits.movedim(-1, 1).contiguous()


PIXELS = {
    "channels first": lambda m, x, y: F.cross_entropy(m(x).movedim(-1, 1), y),
    "rows of pixels": lambda m, x, y: F.cross_entropy(m(x).movedim(-1, 1).flatten(2), y.flatten(1)),
    "one-hot": lambda m, x, y: F.cross_entropy(m(x).movedim(-1, 1), F.one_hot(y, CLASSES).movedim(-1, 1).double()),
    "by hand": by_hand,
}


@pytest.mark.parametrize("name", PIXELS)
@pytest.mark.parametrize("shape", [(4, 5), (3, 4, 3)])
def test_a_loss_over_pixels_may_be_written_in_any_way(name, shape, monkeypatch):
    def build(self, *args, original=Module.__init__):
        original(self, *args)
        self.channels = Channels()

    monkeypatch.setattr(Module, "__init__", build)
    data = pictures(shape)
    assert_same(outcome(PIXELS[name], *data), outcome(flattened, *data))


def channel(m, x):
    return m(x).movedim(-1, 1)


MASKS = {
    "one channel": lambda m, x, y: F.binary_cross_entropy_with_logits(channel(m, x), y[:, None].double()),
    "squeezed": lambda m, x, y: F.binary_cross_entropy_with_logits(channel(m, x).squeeze(1), y.double()),
    "flattened": lambda m, x, y: F.binary_cross_entropy_with_logits(channel(m, x).flatten(), y.flatten().double()),
    "a row each": lambda m, x, y: F.binary_cross_entropy_with_logits(channel(m, x).flatten(1), y.flatten(1).double()),
    "probabilities": lambda m, x, y: F.binary_cross_entropy(channel(m, x).sigmoid(), y[:, None].double()),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_of_one_channel_is_two_classes(name):
    data = pictures(shares=(5, 1))
    two = outcome(lambda m, x, y: F.cross_entropy(F.pad(m(x), (1, 0)).movedim(-1, 1), y), *data, outputs=1)
    assert_same(outcome(MASKS[name], *data, outputs=1), two)


def dice(logits, y):
    probs, truth = logits.softmax(1), F.one_hot(y, CLASSES).movedim(-1, 1)
    return 1 - (2 * (probs * truth).sum((0, 2, 3)) / (probs + truth).sum((0, 2, 3))).mean()


def with_dice(loss):
    return lambda m, x, y: 0.7 * loss(logits := channel(m, x), y) + dice(logits, y)


def test_a_dice_term_is_kept():
    def gce(logits, y):
        return GCELoss()(logits.movedim(1, -1).flatten(0, -2), y.flatten()).mean()

    data = pictures()
    attached = fit(Module(with_dice(F.cross_entropy)).double(), *data, ln.RobustLossCallback(GCELoss()))
    torch.testing.assert_close(weights(attached), weights(fit(Module(with_dice(gce)).double(), *data)))


def test_class_weights_and_smoothing_are_kept():
    loss = nn.CrossEntropyLoss(torch.tensor([0.2, 1, 3]).double(), ignore_index=2, label_smoothing=0.1)
    restated, alone = (fit(Module(with_dice(loss)).double(), *pictures(), *own) for own in ([Restates()], []))
    torch.testing.assert_close(weights(restated), weights(alone))


def test_class_weights_applied_by_hand_are_those_of_the_loss_function():
    by_class = torch.tensor([1, 6, 3]).double()

    def by_hand(m, x, y):
        return (F.cross_entropy(channel(m, x), y, reduction="none") * by_class[y]).mean()

    def given(m, x, y):
        return F.cross_entropy(channel(m, x), y, by_class, reduction="none").mean()

    assert_same(outcome(by_hand, *pictures()), outcome(given, *pictures()))


def test_mining_the_hardest_pixels_leaves_the_others_in_the_audit():
    def hardest(m, x, y):
        return F.cross_entropy(channel(m, x), y, reduction="none").flatten(1).topk(5).values.mean()

    fit(Module(hardest).double(), *(data := pictures()), audit := ln.LabelAuditCallback())
    assert all(torch.equal(audit.result.positions(row).labels, mask) for row, mask in enumerate(data[1]))


def test_a_dice_loss_alone_can_be_audited_and_not_replaced():
    def build():
        module = Module(lambda m, x, y: dice(m.channels(m(x)), y)).double()
        module.channels = Channels()
        return module

    audit, data = ln.LabelAuditCallback(), pictures()
    assert torch.equal(weights(fit(build(), *data, audit)), weights(fit(build(), *data)))
    assert torch.equal(audit.result.positions(3).labels, data[1][3])
    with pytest.raises(ValueError, match=r"add F\.cross_entropy"):
        fit(module := build(), *data, ln.RobustTrainingCallback())
    assert torch.equal(weights(module), weights(build()))


def test_a_stated_term_is_replaced_and_the_rest_is_kept():
    def focal(logits, y):
        own = logits.softmax(1).gather(1, y[:, None])
        return -((1 - own) ** 2 * own.log()).mean()

    def build(loss):
        module = Module(lambda m, x, y: loss(logits := m.channels(m(x)), y) + dice(logits, y)).double()
        module.channels = Channels()
        return module

    stated = fit(build(focal), *pictures(), ln.RobustTrainingCallback(classification_term=focal))
    plain = fit(build(F.cross_entropy), *pictures(), ln.RobustTrainingCallback())
    torch.testing.assert_close(weights(stated), weights(plain))


def test_a_hugging_face_token_classifier_needs_no_argument():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    module, audit = Module(lambda m, **batch: m.bert(**batch).loss), ln.LabelAuditCallback()
    module.bert = transformers.BertForTokenClassification(transformers.BertConfig(vocab_size=9, num_labels=3, **sizes))
    words = [torch.randint(1, 9, (3 + row % 4,)) for row in range(16)]
    tags = [(own % 3).where(torch.arange(len(own)) % 3 > 0, -100) for own in words]

    def collate(rows):
        x, y = padded(rows)
        return {"input_ids": x, "attention_mask": x > 0, "labels": y}

    fit(module, words, tags, audit, ln.RobustTrainingCallback(), size=4, collate=collate)
    for row, own in enumerate(tags):
        view = audit.result.positions(row)
        assert view.places.tolist() == (own >= 0).nonzero()[:, 0].tolist()
        assert view.labels.tolist() == own[own >= 0].tolist()


def test_pictures_may_have_another_size_in_each_batch():
    class Segmenter(Module):
        def forward(self, x):
            return self.unet(x)

    module, audit = Segmenter(lambda m, x, y: F.cross_entropy(m(x), y)), ln.LabelAuditCallback()
    module.unet = UNet(1, CLASSES, 2, 1)
    masks = [torch.randint(CLASSES, (6 + row // 2, 12 - row // 2)) for row in range(8)]
    loader = DataLoader([(own[None].float(), own) for own in masks], 2)
    trainer(audit, ln.RobustTrainingCallback()).fit(module, loader)
    for row, mask in enumerate(masks):
        view = audit.result.positions(row)
        assert torch.equal(view.labels, mask)
        assert torch.equal(view.picture[0], (mask * 127.5).byte())


def test_a_loss_over_positions_beside_a_classifier_is_left_alone():
    def step(m, x, y):
        return F.cross_entropy(m(x).mean(1), y) + F.cross_entropy(m(x).mT, x.argmax(2) % CLASSES)

    x, y, audit = torch.randn(16, 4, WIDTH), torch.arange(16) % CLASSES, ln.LabelAuditCallback()
    fit(Module(step), x, y, audit)
    assert torch.equal(audit.result.labels, y)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (
            lambda m, x, y: F.binary_cross_entropy_with_logits(channel(m, x), channel(m, x).detach().gt(0).double()),
            "3 yes-or-no masks",
        ),
        (
            lambda m, x, y: F.cross_entropy(channel(m, x).repeat(2, 1, 1, 1), y.repeat(2, 1, 1)),
            "Cut patches in the dataset",
        ),
        (lambda m, x, y: F.cross_entropy(channel(m, x), y.where(y > 0, 255)), "contain 255"),
    ],
)
def test_what_cannot_be_followed_is_refused(step, message):
    with pytest.raises(ValueError, match=message):
        outcome(step, *pictures())


def test_the_options_for_positions_are_refused_on_other_labels():
    with pytest.raises(ValueError, match="missing_rate= is for labels per token or pixel"):
        fit(Module(), *draw((16,)), ln.RobustTrainingCallback(missing_rate=0.3))


def test_a_callback_serves_one_kind_of_label_after_another():
    audit = ln.LabelAuditCallback()
    for shape, kind in (((16, 4), ln.PositionAudit), ((16,), ln.LabelAudit), ((16, 3, 3), ln.PositionAudit)):
        fit(Module(), *draw(shape), audit)
        assert isinstance(audit.result, kind)
    restored = ln.LabelAuditCallback()
    restored.load_state_dict(audit.state_dict())
    assert torch.equal(restored.result.scores, audit.result.scores)
    assert restored.result.noise_interval == audit.result.noise_interval


def test_our_module_and_a_plain_loop_train_as_a_users_module_does():
    (x, y), criterion = pictures(), nn.CrossEntropyLoss(ignore_index=255)
    y[:, 0] = 255
    data = DataLoader(list(zip(x, y, strict=True)), 8)
    theirs, ours, looped = (Module(lambda m, x, y: criterion(channel(m, x), y)).double() for _ in range(3))
    trainer(ln.RobustTrainingCallback()).fit(theirs, data)
    module = ln.NoisyClassifier(nn.Sequential(ours.body, ours.head), CLASSES, loss=criterion, optimizer=ours.optimizer)
    trainer(ln.RobustTrainingCallback()).fit(module, data)
    optimizer = looped.configure_optimizers()
    with ln.TrainingLoop(looped, optimizer, data, [ln.RobustTrainingCallback()], epochs=2, loss=criterion) as loop:
        for _ in loop.epochs():
            for batch in loop.batches():
                optimizer.zero_grad()
                loop.loss(channel(looped, batch[0])).backward()
                optimizer.step()
    torch.testing.assert_close(weights(ours), weights(theirs))
    torch.testing.assert_close(weights(looped), weights(theirs))


def test_validation_gives_the_mean_iou_over_the_classes_that_occur():
    predicted, labels = torch.tensor([[0, 0, 0, 1, 1, 3]]), torch.tensor([[0, 0, 1, 1, 2, -100]])
    module = ln.NoisyClassifier(nn.Identity(), 4)
    (logged,) = trainer().validate(module, DataLoader([(F.one_hot(predicted[0], 4).float(), labels[0])]), verbose=False)
    assert logged["val_accuracy"] == pytest.approx(3 / 5)
    assert logged["val_mean_iou"] == pytest.approx((2 / 3 + 1 / 3 + 0) / 3)
