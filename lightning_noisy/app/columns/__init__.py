"""What a table's columns mean: inputs, labels, or several annotators' answers."""

from lightning_noisy.app.columns._answer_columns import annotator_columns, in_columns, in_pairs
from lightning_noisy.app.columns._answer_rows import ANSWER_NAMES, RULE_WORDS, collapsed, in_rows, item_columns
from lightning_noisy.app.columns._answers import MAJORITY, Annotations, Found, TableAnswers, cells_of
from lightning_noisy.app.columns._class_columns import (
    are_ticks,
    asked_class_columns,
    find_class_columns,
    ticked,
    with_one_label_column,
)
from lightning_noisy.app.columns._classes import OTHER_CLASS, Classes
from lightning_noisy.app.columns._columns import (
    Roles,
    choose_roles,
    id_column,
    label_candidates,
    named_columns,
    picture_folder,
)
from lightning_noisy.app.columns._label_cells import (
    IN_LISTS,
    PLACES,
    as_cell,
    find_label_separator,
    labels_by_cell,
    labels_in,
    parsed,
    settle_minus_one,
    split_labels,
    unwrap_lists,
)
from lightning_noisy.app.columns._paths import Locator
