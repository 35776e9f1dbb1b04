"""From a file, in any format that people save, to a table, an array or a picture."""

from lightning_noisy.app.formats._arrays import StoredArray
from lightning_noisy.app.formats._cells import (
    LABEL_NAMES,
    PATH_NAMES,
    TEXT_NAMES,
    UNSPACED,
    has_codes,
    kind_of,
    looks_like_picture,
    name_words,
    sample,
)
from lightning_noisy.app.formats._conll import has_conll_suffix
from lightning_noisy.app.formats._decode import read_lines, read_text
from lightning_noisy.app.formats._file_types import (
    check_readable,
    has_suffix,
    is_example,
    is_saved_dataset,
    is_table_folder,
    shard_files,
)
from lightning_noisy.app.formats._folders import cache_folder, files_under, list_folder, tables_in
from lightning_noisy.app.formats._frames import index_ids, is_frame, table_of_frame
from lightning_noisy.app.formats._label_file import read_label_file
from lightning_noisy.app.formats._lazy import Inputs, LazyInputs, chunks, read
from lightning_noisy.app.formats._mask_files import (
    COLOUR,
    Mask,
    colour_codes,
    colours_of,
    looks_like_mask,
    read_mask,
    upright_size,
)
from lightning_noisy.app.formats._numbers import decimal_mark, is_ambiguous, is_missing, is_number, parse_numbers
from lightning_noisy.app.formats._pictures import (
    MAX_SIDE,
    check_pictures,
    check_pictures_fit,
    for_each_picture,
    held_or_streamed,
    is_picture,
    load_pictures,
    open_picture,
    open_stored,
    problem_lines,
    usual_size,
)
from lightning_noisy.app.formats._read import read_table
from lightning_noisy.app.formats._request import Request
from lightning_noisy.app.formats._revision import NotRewritable, Revision
from lightning_noisy.app.formats._rewrite import rewrite_npz, rewrite_table, write_listing
from lightning_noisy.app.formats._sentence_files import (
    holds_sentences,
    is_stored,
    read_new_sentences,
    read_tagged,
    sentence_files,
)
from lightning_noisy.app.formats._stored_pictures import PictureColumn
from lightning_noisy.app.formats._table import Table, listed, stacked
from lightning_noisy.app.formats._tag_names import Sentence, TagScheme, plain_tag
from lightning_noisy.app.formats._tagged_tables import find_tagged_columns
from lightning_noisy.app.formats._values import flattened
