import csv
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F
from helpers import T, UserModule, close, dataset, loader, step_of, trainer, weights
from lightning_utilities.core.apply_func import apply_to_collection
from torch import nn
from torch.utils.data import TensorDataset

import lightning_noisy as ln
from lightning_noisy.core import ExampleTable, Part, walk
from lightning_noisy.noise import corrupt_labels
from lightning_noisy.tasks import MulticlassTask
from lightning_noisy.testing._problems import Problem
from lightning_noisy.testing._subject import Subject, adam

AUDIT = Subject(ln.LabelAuditCallback)


def f1(flagged, wrong):
    return float(2 * (flagged & wrong).sum() / (flagged.sum() + wrong.sum()))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_weights_are_bit_identical_with_and_without_it(precision):
    results = []
    for callbacks in ([], [ln.LabelAuditCallback()]):
        module = UserModule(lambda m, x, y: F.cross_entropy(m(F.dropout(x)), y))
        module.body.append(nn.BatchNorm1d(8))
        trainer(*callbacks, max_epochs=3, precision=precision).fit(module, loader(shuffle=True))
        results.append(weights(module))
    assert torch.equal(*results)


@pytest.mark.parametrize(("size", "rate"), [(400, 0.2), (800, 0.4)])
def test_the_answer_survives_memorisation(size, rate):
    problem = Problem(size=size, noise_rate=rate, batch_size=64)
    inputs, noisy, clean = problem.draw(size, 1)
    fit = AUDIT.build(problem, adam).run(max_epochs=100, validate=False)
    assert (fit.module(inputs).argmax(1) == noisy).float().mean() > 0.99
    result = fit.method.result
    assert f1(result.flagged, noisy != clean) > 0.85
    assert result.noise_rate == pytest.approx(rate, abs=0.06)
    assert f1(result.margins < 0, noisy != clean) > 0.8
    assert (result.suggested == clean)[result.flagged].float().mean() > 0.85


@pytest.mark.parametrize("rate", [0, 0.3])
@pytest.mark.parametrize("lr", [1e-4, 1e-3])
@pytest.mark.slow
def test_a_slow_start_is_not_taken_for_noise(rate, lr):
    problem = Problem(size=600, noise_rate=rate, batch_size=100)
    fit = AUDIT.build(problem, lambda parameters: torch.optim.Adam(parameters, lr)).run(max_epochs=80, validate=False)
    assert fit.method.result.noise_rate == pytest.approx(rate, abs=0.06)


def test_the_area_under_the_margin_has_its_worked_value():
    tracker = ln.LabelAuditCallback().tracker
    for state in walk(tracker):
        state.allocate(1, 3, torch.device("cpu"))
    for logits in ([2.0, 1, 0], [0.0, 3, 1]):
        tracker.record(step_of(torch.tensor([logits]), torch.tensor([1])))
        tracker.flush()
    tracker.update()
    close(tracker.margins, [0.5])


@pytest.mark.parametrize(("probed", "most"), [(False, 80), (True, 110)])
def test_the_state_is_at_most_80_bytes_an_example_and_30_for_the_probe(probed, most, monkeypatch):
    monkeypatch.setattr("lightning_noisy.posterior._probe._MOST_ROWS", probed << 16)
    audit = ln.LabelAuditCallback()
    trainer(audit).fit(UserModule(), loader(dataset(3000), 500))
    sizes, copies_and_strays = [], []
    for state in walk(audit):
        for name, value in vars(state).items():
            kept = copies_and_strays if name in ("duplicates", "outliers") else sizes
            apply_to_collection(value, torch.Tensor, lambda tensor, kept=kept: kept.append(tensor.nbytes))
    assert most - 20 < sum(sizes) / 3000 <= most
    assert sum(copies_and_strays) / 3000 <= 12


def test_the_matrix_has_true_classes_as_rows():
    clean = torch.arange(3000) % 3
    data = TensorDataset(5 * torch.eye(6)[clean] + torch.randn(3000, 6), corrupt_labels(clean, T))
    audit = ln.LabelAuditCallback()
    trainer(audit, max_epochs=4).fit(UserModule(), loader(data, 100))
    close(audit.result.transition_matrix, T, 0.06)


def test_examples_without_a_label_or_a_visit_are_not_flagged_and_the_result_reloads():
    data, audit = loader(), ln.LabelAuditCallback()
    with pytest.raises(RuntimeError, match="no audit yet"):
        _ = audit.result
    data.dataset.tensors[1][0] = -100
    trainer(audit, limit_train_batches=4).fit(UserModule(), data)
    for rows in (slice(0, 1), slice(32, 40)):
        assert not audit.result.flagged[rows].any()
        assert (audit.result.suggested[rows] == -100).all()
        assert audit.result.margins[rows].isnan().all()
    again = ln.LabelAuditCallback()
    again.load_state_dict(audit.state_dict())
    assert torch.equal(again.result.scores, audit.result.scores)


class Visits(Part):
    def __init__(self):
        self.table = ExampleTable()

    def record(self, step):
        self.table.write(step, self.table.read(step) + 1)

    def update(self):
        self.memory["visits"] = int(self.table.values.sum())

    def result(self, class_names):
        return (class_names, self.memory["visits"]) if self.memory else None


class CountingTask(MulticlassTask):
    def auditor(self):
        return Visits()


@pytest.mark.parametrize("first", [[], [ln.ELRCallback]])
def test_a_task_may_bring_its_own_auditor(first):
    for epochs, checkpoint in ((2, None), (3, "two.ckpt")):
        module, audit = ln.NoisyClassifier(nn.Linear(6, 3), 3), ln.LabelAuditCallback(class_names="abc")
        module.label_task = CountingTask()
        fit = trainer(*(kind() for kind in first), audit, max_epochs=epochs)
        fit.fit(module, loader(), ckpt_path=checkpoint)
        fit.save_checkpoint("two.ckpt")
        assert audit.result == (["a", "b", "c"], 40 * epochs)
    assert "tracker" not in audit.state_dict()["parts"]


@pytest.fixture
def result():
    return ln.LabelAudit(
        labels=torch.tensor([0, 1, 2]),
        scores=torch.tensor([0.1, 0.9, 0.6]),
        flagged=torch.tensor([False, True, True]),
        suggested=torch.tensor([0, 0, 1]),
        noise_rate=0.3,
        noise_interval=(0.2, 0.4),
        transition_matrix=T,
        class_names=["=1+1", "<script>x</script>", "-1"],
        ids=["007", '@a,"b"\nc', "é"],
    )


def test_csv_is_ranked_and_text_stays_text(result, tmp_path):
    result.to_csv(tmp_path / "new" / "issues.csv")
    with open(tmp_path / "new" / "issues.csv", encoding="utf-8", newline="") as file:
        assert list(csv.reader(file)) == [
            ["index", "id", "given_label", "suggested_label", "score", "flagged"],
            ["1", '\'@a,"b"\nc', "<script>x</script>", "'=1+1", "0.9", "True"],
            ["2", "é", "-1", "<script>x</script>", "0.6", "True"],
            ["0", "007", "'=1+1", "'=1+1", "0.1", "False"],
        ]
    assert result.to_frame()["index"].tolist() == [1, 2, 0]


def test_html_is_offline_and_text_stays_text(result, tmp_path):
    result.to_html("report.html", show=[None, torch.rand(3, 8, 8), "<iframe>"].__getitem__, title="<object>")
    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = text.append
    parser.feed((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert not {"iframe", "object", "link"} & {tag for tag, _ in tags}
    assert [attributes["src"][:15] for _, attributes in tags if "src" in attributes] == ["data:image/png;"]
    assert {"<script>x</script>", "<iframe>"} <= {part.strip() for part in text}
    assert "At least 20.0% of the 3 labels" in "".join(text)
    assert [tag for tag, _ in tags].count("script") == 2


def test_a_failed_write_keeps_the_old_file(result, tmp_path):
    (tmp_path / "issues.csv").write_text("old")
    with pytest.raises(IndexError):
        replace(result, class_names=["one"]).to_csv("issues.csv")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("issues.csv", "old")]
