"""The noise that can be planted in spans and masks."""

import random

import pytest
import torch

from lightning_noisy import noise
from lightning_noisy._tags import find_spans, write_spans

SCHEMES = ["BIIB", "BIES", "BILU"]


def sentences(scheme="BIIB"):
    generator, found = random.Random(0), []
    for _ in range(300):
        tags = [generator.choice(["O", "O", "O", "B-PER", "I-PER", "B-LOC", "B-ORG"]) for _ in range(12)]
        found.append(write_spans(find_spans(tags), 12, scheme))
    return found


def spans(tags):
    return {(row, *span) for row, own in enumerate(tags) for span in find_spans(own)}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_spans_are_dropped_whole_at_the_rate(scheme):
    before, after = spans(tags := sentences(scheme)), spans(noise.drop_spans(tags, 0.3))
    assert after < before
    assert len(after) / len(before) == pytest.approx(0.7, abs=0.04)
    assert tags == sentences(scheme)


def test_a_retyped_span_keeps_its_ends_and_never_its_type():
    before, after = spans(tags := sentences()), spans(noise.retype_spans(tags, 1.0))
    assert {own[:3] for own in after} == {own[:3] for own in before}
    assert not after & before


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_shifted_span_moves_one_end_and_overlaps_no_other(scheme):
    tags = sentences(scheme)
    shifted, moves = noise.shift_spans(tags, 1.0, distance=2), set()
    for before, after in zip(tags, shifted, strict=True):
        assert after == write_spans(find_spans(after), 12, scheme)
        for old, new in zip(find_spans(before), find_spans(after), strict=True):
            assert old.kind == new.kind
            moves.add((new.start - old.start, new.end - old.end))
    assert moves == {own for by in range(-2, 3) for own in ((by, 0), (0, by))}


def test_the_seed_decides_and_two_kinds_choose_apart():
    tags = sentences()
    assert noise.drop_spans(tags, 0.5) == noise.drop_spans(tags, 0.5) != noise.drop_spans(tags, 0.5, seed=1)
    assert spans(tags) & spans(noise.drop_spans(tags, 0.5)) != spans(tags) & spans(noise.retype_spans(tags, 0.5))


def mask(*rows):
    return torch.tensor([[[255 if own == "x" else int(own) for own in row] for row in rows]])


MASK = mask("0000002", "0111002", "0111x02", "0111002", "0000000")


@pytest.mark.parametrize(
    ("change", "options", "expected"),
    [
        (noise.drop_objects, {"classes": [1]}, mask("0000002", "0000002", "0000x02", "0000002", "0000000")),
        (noise.swap_objects, {}, mask("0000001", "0222001", "0222x01", "0222001", "0000000")),
        (noise.erode_objects, {}, mask("0000000", "0000000", "0011x00", "0000000", "0000000")),
        (noise.dilate_objects, {"classes": [1]}, mask("0111002", "1111102", "1111x02", "1111102", "0111000")),
    ],
)
def test_objects_change_as_drawn(change, options, expected):
    assert torch.equal(change(MASK, 1.0, **options), expected)
    assert torch.equal(change(MASK.numpy(), 0.0, **options), MASK)


def test_objects_of_a_volume_are_dropped_whole_at_the_rate():
    volumes = torch.zeros(200, 4, 4, 6, dtype=torch.uint8)
    volumes[:, :2, :2, :2] = volumes[:, 2:, 2:, 4:] = 1
    sizes = noise.drop_objects(volumes, 0.25).flatten(1).sum(1)
    assert set(sizes.tolist()) == {0, 8, 16}
    assert sizes.sum() / 3200 == pytest.approx(0.75, abs=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: noise.drop_spans(["O", "B-PER"], 0.5), "a list of sentences"),
        (lambda: noise.drop_spans([[0, 1]], 0.5), "Look class numbers up"),
        (lambda: noise.retype_spans([["B-PER"]], 0.5), "two types"),
        (lambda: noise.drop_objects(MASK[0], 0.5), r"mask\[None\]"),
        (lambda: noise.swap_objects(MASK, 0.5, classes=[1]), "two classes"),
        (lambda: noise.erode_objects(MASK, 30), "between 0 and 1"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
