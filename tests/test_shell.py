"""The command as a scheduler and a shell meet it: signals, locks, full disks, help, and files from ``fit``."""

import errno
import io
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from lightning.fabric.strategies.launchers.subprocess_script import _launch_process_observer
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader

import lightning_noisy as ln
from lightning_noisy import workflow
from lightning_noisy.app.cli import _from_config, main
from lightning_noisy.app.process._lock import only_run_in
from lightning_noisy.app.process._stopping import stoppable
from lightning_noisy.app.run import Job, _folder
from lightning_noisy.app.run._callbacks import EpochBar
from lightning_noisy.data import FileDataModule, PositionDataCallback, PositionDataModule
from lightning_noisy.networks import MLP, Tagger

fcntl, resource = pytest.importorskip("fcntl"), pytest.importorskip("resource")
RUN = ["run", "data.csv", "--out", "runs/out", "--epochs", "3", "--method", "gce", "--accelerator", "cpu"]
OUT, NAMES = Path("runs/out"), np.array(["cat", "dog", "eel"])
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def table(quiet_seeded_and_elsewhere):
    random, classes = np.random.default_rng(0), np.arange(90) % 3
    table = pd.DataFrame(random.normal(size=(90, 3)) + 4 * np.eye(3)[classes], columns=["a", "b", "c"]).round(3)
    table = table.assign(id=[f"item{row}" for row in range(90)], label=NAMES[classes])
    table.to_csv("data.csv", index=False)
    # A test runner's workers may ignore Ctrl-C.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield table
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def ending(words, capsys):
    with pytest.raises(SystemExit) as stop:
        main(words)
    said = capsys.readouterr().err
    assert "Traceback" not in said
    return stop.value.code, said


def signalling(number):
    return lambda *_, **__: signal.raise_signal(number)


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def test_a_run_that_is_stopped_at_each_stage_ends_as_an_unbroken_one(monkeypatch, capsys):
    def in_epoch(title, number):
        return lambda bar, trainer, _: title in bar._name and trainer.current_epoch and signal.raise_signal(number)

    main([*RUN, "--out", "unbroken"])
    stages = [
        (FileDataModule, "fingerprint", signalling(signal.SIGTERM), 143),
        (EpochBar, "on_train_epoch_start", in_epoch("gce", signal.SIGINT), 130),
        # After the last step, where Lightning would forget the signal.
        (EpochBar, "on_train_end", signalling(signal.SIGTERM), 143),
        (EpochBar, "on_train_epoch_start", in_epoch("cross-entropy", signal.SIGTERM), 143),
        (ln.LabelAudit, "to_html", signalling(signal.SIGTERM), 143),
    ]
    for owner, name, stop, status in stages:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, stop)
            code, said = ending(RUN, capsys)
        assert (code, "same command again to resume" in said) == (status, True), name
    litter, others = OUT / ".last.ckpt.0123abcd.tmp", OUT / ".predictions.csv.0123abcd.tmp"
    litter.touch(), others.touch(), (OUT / ".run.lock").touch()
    main(RUN)
    assert set(os.listdir(OUT)) == {others.name, *os.listdir("unbroken")}
    for name in ("issues.csv", "metrics.json", "report.html"):
        assert (OUT / name).read_bytes() == Path("unbroken", name).read_bytes()
    monkeypatch.setattr(torch, "load", signalling(signal.SIGTERM))
    assert ending(["label", "unbroken", "data.csv"], capsys)[0] == 143


def test_from_python_a_stopped_run_neither_returns_nor_exits_with_0(monkeypatch):
    settings = workflow.Settings("data.csv", OUT, epochs=2, method="ce", accelerator="cpu")
    monkeypatch.setattr(EpochBar, "on_train_batch_end", signalling(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        workflow.run(settings)
    monkeypatch.setattr(EpochBar, "on_train_batch_end", signalling(signal.SIGTERM))
    heard = []
    for handler in (lambda *_: heard.append(1), signal.SIG_DFL):
        signal.signal(signal.SIGTERM, handler)
        with pytest.raises(SystemExit) as stop:
            workflow.run(settings)
        assert (stop.value.code, heard) == (143, [1])


def test_a_stop_ends_the_other_ranks_and_a_forks_signal_is_its_own():
    rank = subprocess.Popen(["sleep", "60"])
    with pytest.raises(SystemExit), stoppable(""):
        with FORK.Pool(1) as pool:  # It ends its worker with SIGTERM.
            assert pool.apply(signal.getsignal, [signal.SIGTERM]) == signal.SIG_DFL
        _launch_process_observer([rank])
        signal.raise_signal(signal.SIGTERM)
    assert rank.returncode == -signal.SIGTERM


def test_a_process_that_cannot_take_the_signal_still_ends_with_143(monkeypatch):
    def stuck():
        with stoppable(""):
            with suppress(SystemExit):
                signal.raise_signal(signal.SIGTERM)
            time.sleep(60)
            os._exit(0)

    monkeypatch.setattr("lightning_noisy.app.process._stopping._TO_UNWIND", 0)
    (process := FORK.Process(target=stuck)).start()
    process.join()
    assert process.exitcode == 143


def test_a_second_run_is_refused_before_it_reads(monkeypatch, capsys):
    monkeypatch.setattr(Job, "__init__", raising(AssertionError))
    with only_run_in(OUT), ThreadPoolExecutor() as threads:
        assert ending(RUN, capsys) == (
            2,
            "lightning-noisy: error: Another run is using runs/out. Wait for it to end, or choose another --out.\n",
        )
        (fork := FORK.Process(target=main, args=[RUN])).start()
        fork.join()
        assert fork.exitcode == 2
        with pytest.raises(ValueError, match="Another run"):
            threads.submit(workflow.run, workflow.Settings("data.csv", OUT.absolute())).result()
        monkeypatch.setenv("LOCAL_RANK", "1")
        with only_run_in(OUT):
            assert OUT.exists()
    assert not Path("runs").exists()


def test_the_worker_of_a_killed_run_does_not_keep_the_lock():
    (started, start), (ended, end) = os.pipe(), os.pipe()

    def killed():
        with only_run_in(OUT):
            if not os.fork():
                os.write(start, b".")
                os.read(ended, 1)
            os.kill(os.getpid(), signal.SIGKILL)

    if not (pid := os.fork()):
        killed()
    os.read(started, 1), os.waitpid(pid, 0)
    try:
        with only_run_in(OUT):
            assert os.listdir(OUT) == [".run.lock"]
    finally:
        os.write(end, b".")


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_with_no_locks_stops_nothing(number, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", raising(OSError(number, "No locks")))
    with only_run_in(OUT), only_run_in(OUT):
        assert OUT.is_dir()
    assert not Path("runs").exists()


def test_a_folder_that_cannot_be_written_is_refused_at_once(monkeypatch, capsys):
    assert "data.csv is a file" in ending([*RUN, "--out", "data.csv/out"], capsys)[1]
    monkeypatch.setattr(Path, "mkdir", raising(OSError(errno.EROFS, "Read-only file system")))
    assert ending(RUN, capsys) == (2, "lightning-noisy: error: Cannot write in runs/out: Read-only file system.\n")


def test_a_full_disk_or_a_truncated_file_is_named_and_nothing_is_lost(capsys):
    def ending_with_room(size):
        earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, earlier[1]))
        try:
            return ending(words, capsys)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, earlier)

    words = [*RUN, "--no-baseline"]
    code, said = ending_with_room(5000)
    assert (code, "runs/out/last.ckpt: File too large. Make room" in said) == (1, True)
    main(words)
    before = {path: path.read_bytes() for path in OUT.iterdir()}
    assert "runs/out/model.ckpt: File too large" in ending_with_room(5000)[1]
    assert before == {path: path.read_bytes() for path in OUT.iterdir()}
    for name in ("last.ckpt", "run.json"):
        (OUT / name).write_bytes(before[OUT / name][:-40])
        code, said = ending(words, capsys)
        assert (code, f"{name} is truncated" in said) == (2, True)
    code, said = ending(["fit", "-c", "runs/out/config.yaml", "--ckpt_path", "runs/out/last.ckpt"], capsys)
    assert (code, "checkpoint is truncated" in said) == (2, True)
    text = before[OUT / "config.yaml"]
    for content, message in ((text[: text.index(b"batch_size") + 11], "batch_size must be"), (b"\xff", "not UTF-8")):
        Path("cut.yaml").write_bytes(content)
        code, said = ending(["fit", "-c", "cut.yaml"], capsys)
        assert (code, message in said) == (2, True)


class Failing:
    def __init__(self, fail):
        self.fail = fail

    def __len__(self):
        return 1

    def __getitem__(self, row):
        self.fail()


def in_worker(fail):
    return lambda *_: list(DataLoader(Failing(fail), num_workers=1, multiprocessing_context="fork"))


@pytest.mark.parametrize(
    ("fail", "status", "message"),
    [
        (raising(MemoryError()), 1, "Out of memory. Free"),
        (lambda *_: torch.empty(1 << 60, dtype=torch.uint8), 1, "Out of memory (can't allocate memory"),
        (in_worker(lambda: os.kill(os.getpid(), signal.SIGKILL)), 1, "A loader worker was killed"),
        (in_worker(raising(ValueError("7.jpg: not a picture.\nRemove it."))), 2, "7.jpg: not a picture.\nRemove it.\n"),
    ],
)
@pytest.mark.slow
def test_a_failure_in_training_is_a_message(fail, status, message, monkeypatch, capsys):
    monkeypatch.setattr(Job, "run", fail)
    code, said = ending(RUN, capsys)
    assert (code, said.startswith(f"lightning-noisy: error: {message}")) == (status, True), said


def test_a_checkpoint_that_does_not_fit_in_memory_is_not_called_damaged(monkeypatch):
    Path("last.ckpt").touch()
    monkeypatch.setattr(torch, "load", raising(MemoryError()))
    with pytest.raises(MemoryError):
        _folder.resume_point(Path("last.ckpt"))


def test_a_closed_pipe_does_not_cost_the_run(monkeypatch):
    read, write = os.pipe()
    os.close(read)
    with open(write, "w") as closed, monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(sys, "stdout", closed)
        patch.setattr(sys, "stderr", said := io.StringIO())
        main([*RUN, "--no-baseline"])
    assert (stop.value.code, (OUT / "metrics.json").exists()) == (1, True)
    assert "Cannot write to standard output: Broken pipe" in said.getvalue()


def test_help_and_mistakes_load_no_torch():
    cases = dict.fromkeys(["--help", "run --help", "label -h", "--version", "fit --help", "predict -h"], 0)
    cases |= dict.fromkeys(["", "rnu", "run d --out o --epohcs 3", "run d --out o --method x", "label r", "fit"], 2)
    cases |= dict.fromkeys(["fit --confg c", "test --config=none.yaml", "fit -c none.yaml", "run d --out runs/out"], 2)
    code = f"""
import sys
from lightning_noisy.app.cli import main
for words, status in {cases}.items():
    try:
        main(words.split())
    except SystemExit as stop:
        status -= stop.code
    assert not status and not {{"torch", "numpy", "pandas"}} & sys.modules.keys(), words
"""
    with only_run_in(OUT):
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Did you mean --config?" in done.stderr


def test_nothing_that_lightning_takes_is_refused_unseen(monkeypatch):
    parsers = {}
    monkeypatch.setattr(
        LightningCLI, "parse_arguments", lambda cli, *_: parsers.update(cli._subcommand_parsers) or 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        LightningCLI(LightningModule, subclass_mode_model=True, auto_configure_optimizers=False)
    assert parsers.keys() == _from_config.FLAGS_OF.keys()
    for command, parser in parsers.items():
        flags = [f"{flag}=data.csv" for action in parser._actions for flag in action.option_strings]
        others = ["--conf", "data.csv", "-c", "{seed_everything: 1}", "-c", "-", "--config=s3://a/b", "--model.a+=-1"]
        assert _from_config.answer_at_once(command, [*flags, *others]) is None


class Faulty(Callback):
    def __init__(self):
        int("The user's own fault keeps its traceback.")


class StopAtStep3(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.filterwarnings("ignore:.*exists and is not empty")
def test_fit_finds_a_local_class_saves_on_sigterm_and_writes_the_audit_in_the_files_terms(table, capsys):
    Path("my_own_module.py").write_text("import lightning_noisy as ln\nclass Mine(ln.NoisyClassifier): pass\n")
    table.loc[[0, 5], "label"] = ""
    table.to_csv("data.csv", index=False)
    network = {"class_path": "lightning_noisy.networks.MLP", "init_args": {"in_features": 3, "num_classes": 3}}
    saver = {"class_path": "ModelCheckpoint", "init_args": {"dirpath": ".", "filename": "a", "save_on_exception": True}}
    config = {
        "model": {"class_path": "my_own_module.Mine", "init_args": {"model": network, "num_classes": 3}},
        "data": {"class_path": "lightning_noisy.data.FileDataModule", "init_args": {"path": "data.csv"}},
        "trainer": {"max_epochs": 4, "logger": False, "accelerator": "cpu", "callbacks": [saver]},
    }
    Path("c.yaml").write_text(yaml.safe_dump(config))
    words = ["fit", "-c", "c.yaml", "--trainer.callbacks+=lightning_noisy.LabelAuditCallback"]
    words += ["--trainer.callbacks.out", "audit"]
    code, said = ending([*words, f"--trainer.callbacks+={__name__}.StopAtStep3"], capsys)
    assert (code, "--ckpt_path" in said, os.listdir("audit")) == (143, True, [])
    assert torch.load("a.ckpt", weights_only=True)["global_step"] == 3
    with pytest.raises(ValueError, match="invalid literal"):
        main([*words, f"--trainer.callbacks+={__name__}.Faulty"])
    main([*words, "--ckpt_path", "a.ckpt"])
    issues = pd.read_csv("audit/issues.csv")
    assert len(issues) == 80
    assert issues[["id", "given_label"]].values.tolist() == table.loc[issues["index"], ["id", "label"]].values.tolist()
    assert json.loads(Path("audit/metrics.json").read_text())["flagged"] == issues["flagged"].sum()
    assert f"{table['a'][issues['index'][0]]:g}" in Path("audit/report.html").read_text(encoding="utf-8")


def fitted(module, data, *callbacks, ckpt_path=None):
    flags = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = Trainer(max_epochs=2, callbacks=list(callbacks), **flags)
    trainer.fit(module, datamodule=data, ckpt_path=ckpt_path)
    return trainer


def test_the_files_of_several_labels_and_of_a_crowd(table):
    table.assign(label=table.label + np.where(table.index % 2, ";odd", "")).to_csv("tags.csv", index=False)
    fitted(ln.MultiLabelNoisyClassifier(MLP(3, 4), 4), FileDataModule("tags.csv"), ln.LabelAuditCallback(out="tags"))
    odd = pd.read_csv("tags/issues.csv").query("label == 'odd'")
    assert (odd["given_label"].tolist(), len(odd)) == ((odd["index"] % 2).tolist(), 81)

    table.drop(columns="label").assign(ann=table.label, bob=table.label, cy="cat").to_csv("crowd.csv", index=False)
    data = FileDataModule("crowd.csv", answers=["ann", "bob", "cy"])
    fitted(ln.NoisyClassifier(MLP(3, 3), 3), data, ln.CrowdCallback(out="crowd")).save_checkpoint("done.ckpt")
    # As after a stop while the files were written: no epoch is left.
    fitted(ln.NoisyClassifier(MLP(3, 3), 3), data, ln.CrowdCallback(out="again"), ckpt_path="done.ckpt")
    for folder in ("crowd", "again"):
        issues = pd.read_csv(f"{folder}/issues.csv")
        assert issues["given_label"].tolist() == table.label[issues["index"]].tolist()
        assert set(pd.read_csv(f"{folder}/reliability.csv").iloc[:, 0]) == {"ann", "bob", "cy"}


@pytest.mark.parametrize(("extra", "count"), [([], 27), ([PositionDataCallback], 30)])
def test_the_files_of_tagged_sentences(extra, count):
    lines = [
        {"id": f"s{row}", "tokens": ["to", f"Town{row}x", "now"], "tags": ["O", "B-LOC", "O"]} for row in range(30)
    ]
    Path("words.jsonl").write_text("\n".join(map(json.dumps, lines)))
    data = PositionDataModule("words.jsonl")
    network = Tagger(data.validation.inputs[0].shape[1], len(data.class_names), buckets=data.preprocessing["buckets"])
    module = ln.NoisyClassifier(network, len(data.class_names))
    fitted(module, data, ln.LabelAuditCallback(out="audit"), *(own() for own in extra))
    issues, page = pd.read_csv("audit/issues.csv"), Path("audit/report.html").read_text(encoding="utf-8")
    assert (issues["id"].tolist(), len(issues)) == ([f"s{row}" for row in issues["index"]], count)
    assert [row for row in range(30) if f"Town{row}x" in page] == sorted(issues["index"])


def test_a_loader_of_the_users_own_is_not_taken_for_the_files_rows():
    class Backwards(FileDataModule):
        def train_dataloader(self):
            return DataLoader(list(super().train_dataloader().dataset)[::-1], 32)

    with pytest.warns(UserWarning, match="counts that loader's rows"):
        fitted(ln.NoisyClassifier(MLP(3, 3), 3), Backwards("data.csv"), ln.LabelAuditCallback(out="audit"))
    assert sorted(pd.read_csv("audit/issues.csv")["id"]) == list(range(81))


@pytest.mark.parametrize(("out", "message"), [("data.csv/a", "Cannot write in"), (".", "holds a run"), ("b", "Two")])
def test_a_folder_that_will_not_do_is_refused_before_the_fit(out, message):
    Path("run.json").touch()
    module = ln.NoisyClassifier(MLP(3, 3), 3)
    crowd = ln.CrowdCallback(np.arange(162).reshape(81, 2) % 3, out="b")
    with pytest.raises((ValueError, OSError), match=message):
        fitted(module, FileDataModule("data.csv"), ln.LabelAuditCallback(out=out), crowd)
    assert module.global_step == 0
