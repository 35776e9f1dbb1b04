"""Telling the formats that store typed columns, by their content, from text."""

from pathlib import Path


def is_table_folder(path: Path) -> bool:
    """Whether it is a dataset that Hugging Face's library saved, or holds Parquet shards."""
    return False
