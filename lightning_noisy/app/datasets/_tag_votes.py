"""Several annotators' tags for one sentence, as one set of tags."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from lightning_noisy._tags import OUTSIDE, find_spans, write_spans
from lightning_noisy.app.formats import Sentence, TagScheme


def with_one_version(sentences: Sequence[Sentence], scheme: TagScheme, notes: list[str]) -> list[Sentence]:
    """Each sentence once, where it first occurs. The tags are those that ``scheme`` has read."""
    groups: dict[Hashable, dict[Hashable, Sentence]] = {}
    for place, sentence in enumerate(sentences):
        key = place if sentence.item is None else (sentence.item, sentence.split, *sentence.words)
        versions = groups.setdefault(key, {})
        # An annotator's later version replaces the earlier.
        if any(sentence.tags["label"]) or sentence.annotator not in versions:
            versions[sentence.annotator or place] = sentence
    if shared := sum(len(versions) > 1 for versions in groups.values()):
        notes.append(
            f"{shared:,} sentences have several annotators' tags. Each word has those that most of them gave; the "
            "annotators are not compared."
        )
    return [_merged(list(versions.values()), scheme.has_spans) for versions in groups.values()]


def _merged(versions: list[Sentence], has_spans: bool) -> Sentence:
    first = versions[0]
    if len(versions) == 1:
        return first
    truths = {
        role: next((v.tags[role] for v in versions if any(v.tags[role])), tags) for role, tags in first.tags.items()
    }
    given = [version.tags["label"] for version in versions if version.tags["label"]]
    tags = [_vote([tag for tag in column if tag], has_spans) for column in zip(*given, strict=True)]
    if has_spans:
        valid = write_spans(find_spans([tag or OUTSIDE for tag in tags]), len(tags))
        tags = [new if old else "" for old, new in zip(tags, valid, strict=True)]
    return replace(first, tags=truths | {"label": tags})


def _vote(tags: list[str], has_spans: bool) -> str:
    """Whether the word is marked, then its type, then its prefix. Half suffice to mark it, since most mistakes are
    omissions; and a tie continues an entity, so that one is not cut where an annotator began it late."""
    marked = [tag for tag in tags if tag != OUTSIDE]
    if not marked or 2 * len(marked) < len(tags):
        return OUTSIDE if tags else ""
    kind = Counter(tag[2:] if has_spans else tag for tag in marked).most_common(1)[0][0]
    if not has_spans:
        return kind
    return f"B-{kind}" if marked.count(f"B-{kind}") > marked.count(f"I-{kind}") else f"I-{kind}"
