import gc
import logging

import pytest
import torch

torch.set_num_threads(1)
# With the libraries loaded, the collector's usual pace takes a twentieth of the suite's time.
gc.set_threshold(20_000, 20, 20)


@pytest.fixture(autouse=True)
def quiet_seeded_and_elsewhere(tmp_path, monkeypatch):
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
