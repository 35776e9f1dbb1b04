"""SOP and SOP+, on the worked example and on a user's module."""

import pytest
import torch
import torch.nn.functional as F
from helpers import P, UserModule, Y, close, fitted, loader, trainer, weights
from test_label_correction import CLEAN, NOISY, PROBLEM, STILL, Scripted, epoch_losses
from test_transition_methods import NoForward

import lightning_noisy as ln
from lightning_noisy.augment import StrongAugmentation
from lightning_noisy.testing import CHECKS, Subject
from lightning_noisy.testing._subject import adam

Q = torch.tensor([0.314815, 0.509259, 0.175926])
PLUS = {"consistency": 0.9, "balance": 0.1}


class Started(ln.SOPCallback):
    def prepare(self, run):
        self._u.values[:], self._v.values[:] = 0.5, torch.tensor([0.4, 0.3, 0.1])


def test_the_loss_and_the_steps_of_u_and_v_on_the_worked_example():
    sop = Started(0.1, 0.01, warm_up=False)
    close(epoch_losses(ln.NoisyClassifier(Scripted([P]), 3), Y, sop), [0.674798 + 1.268200])
    # Before it is normalised q is [.34, .55, .19], and the second term's residual is [.84, -.75, -.01].
    close(sop.absorbed, [(0.5 - 0.1 * (1 / 1.08 - 1 / 0.55 - 1.5)) ** 2])
    close(sop._v.values, [[0.4 + 0.01 * 4 * 0.4 * 0.84, 0.3, 0.1 - 0.01 * 4 * 0.1 * 0.01]])


def test_sop_plus_adds_consistency_and_balance():
    other = torch.tensor([[0.1, 0.6, 0.3]]).double()
    # The strong view of row 0 is row 1.
    module = ln.NoisyClassifier(Scripted([torch.cat([P, other])]), 3, optimizer=STILL)
    seen = epoch_losses(module, Y, Started(augment=lambda x: x + 1, **PLUS))
    close(seen, [1.942998 + 0.9 * (P * (P / other).log()).sum() - 0.1 * (3 * Q).log().mean()])


@pytest.mark.parametrize("weight", [1, 0.5])
def test_the_second_view_trains_a_users_network_as_if_written_by_hand(weight):
    def by_hand(module, x, y):
        logits = module(x)
        missed = (F.one_hot(logits.argmax(1), 3) - F.one_hot(y, 3)).square().sum(1).float().mean()
        apart = F.kl_div(module(-x).log_softmax(1), logits.detach().softmax(1), reduction="batchmean")
        return F.cross_entropy(logits, y) + missed + 0.9 * apart

    # A factor of 1 that the package cannot see past takes the other way through the loss.
    def own(module, x, y):
        loss = F.cross_entropy(module(x), y)
        return loss if weight == 1 else weight * (loss + loss)

    sop = ln.SOPCallback(0, 0, initial_scale=1e-8, consistency=0.9, augment=torch.neg)
    close(fitted(own, sop), fitted(by_hand), 1e-4)


@pytest.mark.parametrize(("epochs", "scale"), [(600, 1e-8), (150, 1e-4), (10, 0.1)])
def test_a_short_run_starts_further_from_zero(epochs, scale):
    class Noted(ln.SOPCallback):
        def observe(self, step):
            self.scales = [float(own.values.std()) / scale for own in (self._u, self._v)]

        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = True

    fitted(None, sop := Noted(), max_epochs=epochs)
    close(sop.scales, [1, 1], 0.3)


@pytest.mark.parametrize(
    ("predicted", "epochs", "waits"),
    [([50, 70, 72, 73, 90], 20, 4), ([50, 70, 80, 90, 95], 6, 3), ([70, 60], 20, 2), ([35, 35, 35, 80, 80], 20, 5)],
)
def test_the_parameters_wait_while_the_network_learns_fast(predicted, epochs, waits):
    class Noted(ln.SOPCallback):
        def end_epoch(self, run):
            absorbed.append(self.absorbed.clone())

    rows = torch.arange(100)
    script = [F.one_hot((rows + (rows >= count)) % 3, 3) * 0.7 + 0.1 for count in predicted]
    script, absorbed = script + script[-1:] * (epochs - len(script)), []
    epoch_losses(ln.NoisyClassifier(Scripted(script), 3), rows % 3, Noted())
    assert sum(torch.equal(own, absorbed[0]) for own in absorbed) == waits


def test_the_absorbed_labels_are_the_wrong_ones():
    absorbed = Subject(ln.SOPCallback).build(PROBLEM, adam).run(max_epochs=12, validate=False).method.absorbed
    assert ((absorbed > 0.5) == (NOISY != CLEAN)).float().mean() > 0.88


def test_a_module_with_no_forward_is_refused_or_given_one():
    data, module = loader(torch.utils.data.TensorDataset(torch.randn(8, 3), torch.arange(8) % 3)), NoForward()
    with pytest.raises(ValueError, match="NoForward has no forward. Pass forward_fn="):
        trainer(ln.SOPCallback(**PLUS)).fit(module, data)
    trainer(ln.SOPCallback(**PLUS, forward_fn=module.net)).fit(module, data)
    assert weights(module).isfinite().all()


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_the_second_view_runs_in_the_trainers_precision(precision):
    module, kinds = UserModule(), set()
    module.head.register_forward_hook(lambda layer, inputs, output: kinds.add(output.dtype))
    trainer(ln.SOPCallback(**PLUS), precision=precision).fit(module, loader())
    assert kinds == {torch.bfloat16}


@pytest.mark.slow
@pytest.mark.parametrize("row", ["resumes", "costs_little"])
def test_sop_plus_meets_the_contract(row):
    CHECKS[row](Subject(ln.SOPCallback, PLUS))


@pytest.mark.slow
def test_sop_plus_does_not_depend_on_the_ranks():
    CHECKS["ranks_do_not_matter"](Subject(ln.SOPCallback, PLUS | {"augment": torch.nn.Tanh()}))


def test_each_picture_gets_a_strong_view_of_its_own():
    views = StrongAugmentation()(torch.randn(1, 3, 16, 16).expand(200, -1, -1, -1))
    covered = torch.stack([view.flatten().unique(return_counts=True)[1].max() for view in views]) / (3 * 256)
    assert 1 / 17 < covered.min() < covered.max() <= 1 / 4
    assert views.mean((1, 2, 3)).std() > 0.2 and views.std((1, 2, 3)).std() > 0.2
