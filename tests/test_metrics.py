import pytest
import torch
from helpers import close

from lightning_noisy.metrics import LabelPrecision, LabelRecall, Memorisation, TotalVariation
from lightning_noisy.testing._pool import on_each_rank

GIVEN, TRUE = torch.tensor([0, 0, 0, 1, 1, 0, 1]), torch.tensor([0, 0, 0, 0, 0, 1, -100])
SELECTED = torch.tensor([1, 0, 1, 1, 0, 1, 1]).bool()
FIRST = torch.tensor([0.9, 0.6, 0.2, 0.4, 0.8, 0.3, 0.5])
LOGITS = torch.stack([FIRST, 1 - FIRST], 1).log()
CASES = [
    (LabelPrecision, (SELECTED, GIVEN, TRUE), 2 / 4),
    (LabelRecall, (SELECTED, GIVEN, TRUE), 2 / 3),
    (Memorisation, (LOGITS, GIVEN, TRUE), 1 / 3),
    (TotalVariation, (LOGITS, torch.zeros(7, 2)), 1.4 / 7),
]


@pytest.mark.parametrize(("kind", "columns", "expected"), CASES)
def test_worked_values(kind, columns, expected):
    close(kind()(*columns), expected)


def test_selections_may_be_weights():
    close(LabelPrecision()(FIRST, GIVEN, TRUE), 1.7 / 3.2)
    close(LabelRecall()(FIRST, GIVEN, TRUE), 1.7 / 3)


def test_no_rows_give_zero_and_nan_is_not_hidden():
    assert LabelPrecision()(torch.zeros(7), GIVEN, TRUE) == Memorisation()(LOGITS, GIVEN, GIVEN) == 0
    assert TotalVariation()(LOGITS * torch.nan, LOGITS).isnan()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "columns", "expected"), CASES)
def test_unequal_shares_across_ranks(kind, columns, expected):
    def compute():
        metric, rows = kind(), slice(2) if torch.distributed.get_rank() else slice(2, None)
        metric.update(*(column[rows] for column in columns))
        return metric.compute()

    close(torch.stack(on_each_rank(compute)), [expected] * 2)
