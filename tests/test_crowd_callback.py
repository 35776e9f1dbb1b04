"""Training on every answer."""

import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from crowds import crowd, fit, rules, wrong
from helpers import UserModule, close, loader, trainer, weights
from test_aggregate import BROAD, MIXED

import lightning_noisy as ln


class Targets(ln.ObjectiveCallback):
    """Keeps each row's last target."""

    def __init__(self):
        super().__init__()
        self.table = ln.ExampleTable("classes")

    def weight(self, step):
        self.table.write(step, step.target if step.target.ndim == 2 else F.one_hot(step.target, step.logits.shape[1]))


def targets(data, callback, **options):
    fit(data, callback, own := Targets(), **options)
    return own.table.values


def test_the_first_epoch_trains_on_the_posterior_of_the_answers_alone():
    data = crowd(MIXED)
    close(targets(data, ln.CrowdCallback(data.answers), epochs=1), ln.aggregate_labels(data.answers).probs, 1e-3)


def test_later_targets_join_the_answers_to_what_the_inputs_say():
    data = crowd([0.9, 0.4, 0.4, 0.4, 0.4], each=2, apart=2.0)
    callback = ln.CrowdCallback(data.answers)
    found, alone = (
        wrong(data, targets(data, callback).argmax(1)),
        wrong(data, ln.aggregate_labels(data.answers).consensus),
    )
    assert found < min(alone, wrong(data, data.x[:, :3].argmax(1))) - 0.03
    assert abs(wrong(data, callback.result.consensus) - found) < 0.02
    by_the_best = data.answers.query("worker == 0").task.tolist()
    assert (callback.result.consensus != data.true)[by_the_best].float().mean() < 0.065


def test_the_model_tells_two_annotators_apart_where_they_cannot():
    data = crowd([0.95, 0.1], each=2)
    fit(data, callback := ln.CrowdCallback(data.answers))
    close(callback.result.workers.accuracy.tolist(), [0.97, 0.4], 0.07)


def test_the_batches_own_labels_do_not_matter():
    data = crowd(MIXED)
    close(*(weights(fit(data, ln.CrowdCallback(data.answers), labels=own, epochs=3)[0]) for own in (None, data.true)))


def test_one_annotator_is_robust_training():
    data = crowd([0.5], size=600, each=1)
    labels, robust = torch.tensor(data.answers.label.to_numpy()), ln.RobustTrainingCallback()
    close(weights(fit(data, robust, labels=labels)[0]), weights(fit(data, ln.CrowdCallback(data.answers))[0]), 1e-3)
    assert robust.correction == 1


def test_a_single_answer_counts_for_what_its_annotator_is_worth():
    data = crowd([0.95, 0.95, 0.0], size=600, each=1, apart=2.0)
    named, nameless = (targets(data, ln.CrowdCallback(own)) for own in (data.answers, data.answers.assign(worker=0)))
    assert wrong(data, named.argmax(1)) < wrong(data, nameless.argmax(1)) - 0.015


def test_rules_train_a_better_model_than_their_majority():
    data = rules(BROAD, apart=2.0)
    majority = ln.aggregate_labels(data.answers, method="majority").consensus
    assert fit(data, ln.CrowdCallback(data.answers, True))[1] > fit(data, labels=majority)[1] + 0.1


def test_a_row_with_no_answer_is_not_trained_on():
    data, ends = crowd(MIXED), []
    for scale in (1, -5):
        data.x[::4] *= scale
        ends.append(weights(fit(data, callback := ln.CrowdCallback(data.answers.query("task % 4 > 0")), epochs=3)[0]))
    close(*ends)
    assert (callback.result.consensus[::4] == -100).all()


def test_answers_that_reach_beyond_a_subset_are_about_the_dataset_beneath_it():
    data, rows = crowd(MIXED), torch.randperm(400)[:300].tolist()
    names = np.array([f"photo {row}" for row in range(400)])
    for answers, options, ids in (
        (data.answers, {}, list(map(str, rows))),
        (data.answers.assign(task=names[data.answers.task]), {"items": names}, list(names[rows])),
    ):
        callback = ln.CrowdCallback(answers, **options)
        assert fit(data, callback, rows=rows, labels=data.true)[1] > 0.9
        assert (callback.result.consensus == data.true[rows]).float().mean() > 0.95
        assert callback.result.ids == ids


def test_answers_about_other_rows_or_numbered_otherwise_give_a_warning():
    data, names = crowd(MIXED), np.array(["low", "medium", "high"])
    with pytest.warns(UserWarning, match="each answer is training the wrong example"):
        fit(data, ln.CrowdCallback(data.answers), labels=data.true.roll(1), epochs=1)
    named = data.answers.assign(label=names[data.answers.label])
    with pytest.warns(UserWarning, match="numbered differently.*class_names="):
        fit(data, ln.CrowdCallback(named), labels=data.true, epochs=1)
    assert fit(data, ln.CrowdCallback(named), ln.LabelAuditCallback(class_names=names), labels=data.true)[1] > 0.9


def test_answers_that_the_inputs_cannot_predict_give_a_warning_whatever_the_batches_labels():
    data = crowd(MIXED)
    with pytest.warns(UserWarning, match="no better than chance"):
        fit(data, ln.CrowdCallback(data.answers.assign(task=(data.answers.task + 1) % 400)), epochs=2)
    with pytest.warns(UserWarning, match="is a Subset, and the tasks were taken for positions"):
        fit(data, ln.CrowdCallback(data.answers.query("task < 250")), rows=[*range(299), 350], epochs=1)
    with pytest.raises(ValueError, match="own label is -100"):
        fit(data, ln.CrowdCallback(data.answers), labels=torch.full((400,), -100))


def test_it_composes_with_the_audit_and_with_checked_labels():
    data = crowd([0.9, *[lambda true: [1, 0, 2][true]] * 2], each=3)
    majority = ln.aggregate_labels(data.answers).labels
    audit = ln.LabelAuditCallback(verified={row: int(data.true[row]) for row in range(0, 400, 5)})
    callback = ln.CrowdCallback(data.answers)
    assert fit(data, callback, audit, labels=majority, epochs=14, lr=0.05)[1] > 0.85
    for result in (audit.result, callback.result):
        assert result.noise_interval[0] < wrong(data, majority) < result.noise_interval[1]
    assert wrong(data, callback.result.consensus) < 0.05


def test_the_result_comes_back_from_a_checkpoint_and_other_answers_are_refused(tmp_path):
    answers = crowd(MIXED, size=40).answers
    runner = trainer(callback := ln.CrowdCallback(answers))
    with pytest.warns(UserWarning, match="wrong example"):
        runner.fit(UserModule(), loader())
    runner.save_checkpoint(path := tmp_path / "last.ckpt")
    torch.save(callback.state_dict(), buffer := io.BytesIO())
    (again := ln.CrowdCallback(answers)).load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    close(again.result.probs, callback.result.probs)
    with pytest.raises(ValueError, match="answers differ"):
        trainer(ln.CrowdCallback(answers[1:]), max_epochs=3).fit(UserModule(), loader(), ckpt_path=path)


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (lambda: [ln.CrowdCallback()], "has no answers"),
        (lambda: [ln.CrowdCallback(crowd(MIXED, size=41).answers)], "task 40, and the rows of the training dataset"),
        (lambda: [ln.CrowdCallback(crowd(MIXED, size=40, classes=4).answers)], "4 different labels.*3 classes"),
        (lambda: [ln.CrowdCallback([[0, 1]] * 40), ln.RobustTrainingCallback()], "each set the target"),
    ],
)
def test_what_does_not_fit_is_refused(callbacks, message):
    with pytest.raises(ValueError, match=message):
        trainer(*callbacks()).fit(UserModule(), loader())
