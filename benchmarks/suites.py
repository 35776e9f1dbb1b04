"""Which runs make up each table."""

from collections.abc import Sequence
from typing import NamedTuple


class Job(NamedTuple):
    dataset: str
    method: str
    seed: int
    network: str


def jobs(datasets: Sequence[str], methods: Sequence[str], seeds: int, network: str = "mlp") -> list[Job]:
    """Every combination. Music genre is tiny, so it always gets ten seeds."""
    return [
        Job(dataset, method, seed, network)
        for seed in range(max(seeds, 10))
        for dataset in datasets
        for method in methods
        if seed < (10 if dataset.startswith("music") else seeds)
    ]


NOISY = [
    *("fashion-sym20", "fashion-sym50", "fashion-pair45"),
    *("cifar-worst", "cifar-random1", "cifar-aggregate", "news-crowd", "music-crowd"),
]
CLEAN = ["fashion-clean", "cifar-clean", "news-clean", "music-clean"]
IMBALANCED = ["fashion-sym20-imbalanced"]
COMPARED = ["cifar-worst", "fashion-sym50", "fashion-pair45"]
CROWDS = ["news-crowd", "music-crowd"]
SELECTION = [
    *("decoupling", "co-teaching", "co-teaching-true-rate", "co-teaching-plus", "jocor"),
    *("self-paced", "self-paced-geometric", "mentornet", "mentornet-data-driven", "pes", "pes-semi", "dividemix"),
    "promix",
]
CORRECTION = [
    *("gce", "elr", "selfie", "joint-optimization", "elr-plus", "sce", "nce-rce"),
    *("mae", "soft-bootstrap", "hard-bootstrap", "label-smoothing", "sop", "sop-plus"),
]

SUITES = {
    "robust": jobs(NOISY, ["auto"], 3) + jobs(NOISY, ["ce"], 1),
    "harmless": jobs(CLEAN + IMBALANCED, ["auto"], 3)
    + jobs(CLEAN[:2], ["ce"], 1)
    + jobs(CLEAN[2:] + IMBALANCED, ["ce"], 3),
    "correction": jobs(CROWDS, ["ce", *CORRECTION], 1),
    "selection": jobs(COMPARED, ["ce", *SELECTION], 1),
}
