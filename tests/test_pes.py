import math

import pytest
import torch
import torch.nn.functional as F
from helpers import UserModule, close, dataset, loader, trainer
from lightning.pytorch import Callback
from test_label_correction import scripted_losses, two_classes
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.models import VisionTransformer, resnet18

import lightning_noisy as ln


class Changes(Callback):
    """Which of the watched submodules changed during each epoch, and at each epoch's start."""

    def __init__(self, *names):
        self.names, self.trained, self.reset, self.last = names, [], [], None

    def changed(self, module):
        now = {
            name: torch.cat([value.flatten() for value in module.get_submodule(name).state_dict().values()])
            for name in self.names
        }
        before, self.last = self.last or now, now
        return [name for name in self.names if not torch.equal(before[name], now[name])]

    def on_train_epoch_start(self, trainer, module):
        self.reset.append(self.changed(module))

    def on_train_epoch_end(self, trainer, module):
        self.trained.append(self.changed(module))


def holding(network):
    module = UserModule(lambda m, x, y: F.cross_entropy(m.net(x), y))
    del module.body, module.head
    module.net = network
    return module


def pictures():
    return loader(TensorDataset(torch.randn(8, 3, 32, 32), torch.arange(8) % 3), 4)


@pytest.mark.parametrize(("keep_frozen", "last"), [(False, ["body", "head"]), (True, ["body"])])
def test_what_trains_and_what_is_reset_at_each_epoch(keep_frozen, last):
    changes = Changes("body", "head")
    pes = ln.PESCallback(["body", "head"], [2, 2], keep_frozen=keep_frozen)
    trainer(pes, changes, max_epochs=5).fit(UserModule(), loader())
    assert changes.trained == [["body", "head"]] * 2 + [["head"]] * 2 + [last]
    assert changes.reset == [[], [], ["head"], [], []]


@pytest.mark.filterwarnings("ignore:.*starving")
def test_a_resnet_keeps_its_frozen_batch_norm_statistics():
    early, late, head = names = "net.layer1", "net.layer4", "net.fc"
    changes, module = Changes(*names), holding(resnet18(num_classes=3))
    blocks = [["net.conv1", "net.bn1", "net.layer1", "net.layer2", "net.layer3"], late, head]
    trainer(ln.PESCallback(blocks, [1, 1, 1]), changes, max_epochs=4).fit(module, pictures())
    assert changes.trained == [[early, late, head], [late, head], [head], [early, late, head]]
    assert changes.reset == [[], [late, head], [head], []]
    assert all(layer.training for layer in module.modules())


def test_a_transformer_is_reset_attention_included():
    first, second = (f"net.encoder.layers.encoder_layer_{index}" for index in range(2))
    attention = f"{second}.self_attention"
    changes, module = Changes(first, attention), holding(VisionTransformer(32, 16, 2, 2, 8, 16, num_classes=3))
    trainer(ln.PESCallback([first, [second, "net.heads"]], [1, 1]), changes, max_epochs=3).fit(module, pictures())
    assert changes.reset[1] == changes.trained[1] == [attention]
    with pytest.raises(ValueError, match="pos_embedding.*initialiser="):
        trainer(ln.PESCallback(["net.conv_proj", "net.encoder"])).fit(module, pictures())


def test_later_blocks_learn_at_a_scaled_rate_that_the_optimiser_never_keeps():
    changes = Changes("head")
    runner = trainer(ln.PESCallback(["body", "head"], [1, 1], lr_scale=0), changes, max_epochs=3)
    runner.fit(UserModule(), loader())
    assert changes.trained == [["head"], [], ["head"]]
    assert runner.optimizers[0].param_groups[0]["lr"] == 0.1


def test_with_a_forward_function_confident_examples_are_those_predicted_as_labelled():
    module, (x, y) = UserModule(), dataset().tensors
    pes = ln.PESCallback(epochs=[1, 1], forward_fn=lambda inputs: inputs[:, :3])
    trainer(pes, max_epochs=3).fit(module, loader())
    expected = x[:, :3].argmax(1) == y
    assert torch.equal(pes.confident.mask.values, expected)
    close(pes.confident.class_weights * y[expected].bincount(), [expected.sum() / 3] * 3)


def test_the_last_phase_trains_on_examples_confident_over_two_visits_with_the_classes_balanced():
    # Row 2 is confident only on average, and row 3 only at its last visit.
    first = [[0.9, 0.8, 0.9, 0.1, 0.3, 0.7], [0.9, 0.8, 0.4, 0.6, 0.3, 0.7], [0.9, 0.8, 0.7, 0.6, 0.4, 0.7]]
    seen = scripted_losses(ln.PESCallback(epochs=[1, 1]), two_classes(first), [0, 0, 0, 0, 1, 1])
    close(seen[0], -math.log(0.9 * 0.8 * 0.9 * 0.1 * 0.7 * 0.3) / 6)
    close(seen[2], -(math.log(0.9 * 0.8 * 0.7) / 3 + math.log(0.6)) / 2)


@pytest.mark.filterwarnings("ignore:.*starving")
def test_pes_semi_stops_its_blocks_early_too():
    changes = Changes("model.0", "model.2")
    module = ln.PESSemiModule(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)), 3, epochs=[1, 1])
    trainer(changes, max_epochs=3).fit(module, loader())
    assert changes.trained == [["model.0", "model.2"], ["model.2"], ["model.0", "model.2"]]
    assert changes.reset == [[], ["model.2"], []]


def test_a_starved_class_gets_a_warning():
    pes = ln.PESCallback(epochs=[1, 1], forward_fn=lambda inputs: inputs[:, :3] - torch.tensor([0, 0, 99]))
    with pytest.warns(UserWarning, match="starving class 2"):
        trainer(pes, max_epochs=3).fit(UserModule(), loader())


@pytest.mark.parametrize("flags", [{"max_epochs": 4}, {"max_epochs": 99, "max_steps": 20}])
def test_a_schedule_that_cannot_finish_is_reported(flags):
    with pytest.warns(UserWarning, match="needs 31 epochs.*has 4"):
        trainer(ln.PESCallback(["body", "head"], [25, 5]), **flags).fit(UserModule(), loader())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["body", "haed"],), "'haed'.*body, head"),
        ((["body", "body.0"],), "share parameters"),
        ((["body.0", "body.1"],), "no parameters"),
        ((["body", "head"], [3]), "each of the 2 blocks"),
        (("head",), "two or more"),
    ],
)
def test_bad_blocks_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        trainer(ln.PESCallback(*arguments)).fit(UserModule(), loader())


def test_the_default_blocks_are_the_last_layer_and_the_rest():
    changes, module = Changes("net.0", "net.2"), holding(nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3)))
    trainer(ln.PESCallback(), changes, max_epochs=8).fit(module, loader())
    assert changes.trained[:4] == [["net.0", "net.2"], ["net.2"], ["net.2"], ["net.0", "net.2"]]
