"""From the bytes of a text file to its text."""

import codecs
import gzip
import re
import zlib
from pathlib import Path

from charset_normalizer import from_bytes

from lightning_noisy._memory import check_memory

MAX_BYTES = 2 << 30
TOO_LARGE = "Keep fewer rows or columns, or save numbers as .npz."
_USUAL = ["utf_8", "utf_16", "cp1252"]
_GUESSED = (
    "The file is not UTF-8; read it as Windows-1252. If letters look wrong, pass --encoding: its own, such as cp1251, "
    "or utf-8 to find the line at which it is damaged."
)


def read_text(path: Path, encoding: str | None = None) -> tuple[str, list[str]]:
    """The text of a file, gzipped or not, and a note if its encoding was a guess."""
    text, _, guessed = decode(path, encoding)
    return text, [_GUESSED] * guessed


def decode(path: Path, encoding: str | None) -> tuple[str, str, bool]:
    """The text, the codec that writes it as it was written, and whether that was a guess."""
    # Reading holds the bytes and two copies of the text. Small files are not checked, since a folder has many.
    if 1 << 24 < (size := path.stat().st_size) <= MAX_BYTES:
        check_memory(3 * size, f"The text of {path}", TOO_LARGE)
    if size > MAX_BYTES or len(data := _read_bytes(path)) > MAX_BYTES:
        raise ValueError(f"{path} holds over {MAX_BYTES >> 30} GiB, the limit. Split it, or save numbers as .npz.")
    if data.startswith(codecs.BOM_UTF8):
        # The mark settles it, also for a damaged file, whose other letters Windows-1252 would garble.
        encoding = "UTF-8"
    # With so small a sample, the first valid encoding wins. Larger ones take unusual UTF-8 for Windows-1252.
    found = from_bytes(
        data, steps=1, chunk_size=1, threshold=100, cp_isolation=_USUAL, preemptive_behaviour=False
    ).best()
    guessed = not encoding and found is not None and found.encoding == "cp1252"
    encoding = found.encoding if found and (found.bom or not encoding) else encoding or "UTF-8"
    try:
        start = data[:10_000].decode(encoding, "replace").rstrip("\0")
        if len(re.findall(r"[\0-\x08]", start)) > max(1, len(start) / 100):
            raise ValueError(
                f"{path} is not a text file. Unpack it, or save the table as CSV, Parquet or .xlsx. "
                "If it is UTF-16, it is truncated; or, if it has no byte-order mark, pass --encoding utf-16-le or "
                "utf-16-be."
            )
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"--encoding {encoding} is not known. Examples: utf-8, cp1250, cp1251, cp932, gbk.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: not valid {encoding}. The file is truncated, mixes encodings or has another one. "
            "Save it as UTF-8, or pass --encoding, such as cp1250 (Central European), cp1251 (Cyrillic), "
            "cp932 (Japanese) or gbk (Chinese)."
        ) from None
    codec = "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else encoding
    return text.rstrip("\x1a\0").replace("\0", "").replace("\ufeff", ""), codec, guessed


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """The lines that are not blank, without the spaces around them."""
    return [*filter(None, map(str.strip, read_text(path, encoding)[0].splitlines()))]


def _read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        try:
            return gzip.open(file).read(MAX_BYTES + 1) if file.peek(2).startswith(b"\x1f\x8b") else file.read()
        except (EOFError, gzip.BadGzipFile, zlib.error):
            raise ValueError(f"{path} is truncated or damaged. Compress or download it again.") from None
