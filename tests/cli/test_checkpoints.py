import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchvision

from memopt.resnet.training.run import Training
from memopt.resnet.training.trainer import Trainer

TIMINGS = ("images_per_second", "peak_memory_bytes", "seconds")
TINY = ("--net-type", "resnet.nets:tiny")
NOISY = ("--net-type", "resnet.nets:noisy")

# Dies with half of the second epoch's latest.pt written.
KILLED_WHILE_SAVING = """
import os, signal, sys
from pathlib import Path
from memopt.cli import main

def fsync(descriptor, real=os.fsync):
    if Path("killed/model_2.pt").exists() and list(Path("killed").glob(".latest.pt.*")):
        os.ftruncate(descriptor, 1000)
        os.kill(os.getpid(), signal.SIGKILL)
    real(descriptor)

os.fsync = fsync
main(sys.argv[1:])
"""

# One launch serves for two runs. They meet at different ports, or the second would read stale keys.
TRAINS_AND_RESUMES = """
import os, sys
from memopt.cli import main

port, *flags = sys.argv[1:]
assert main(["train", *flags, "--save", "whole"]) == 0
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, TORCHELASTIC_USE_AGENT_STORE="False")
assert main(["train", *flags, "--resume", "whole/model_1.pt", "--save", "resumed"]) == 0
"""

HOLDS_THE_LOCK = """
import fcntl, sys
lock = open("checkpoints/.lock", "a")
fcntl.lockf(lock, fcntl.LOCK_EX)
print(flush=True)
sys.stdin.read()
"""


def load(path):
    return torch.load(path, weights_only=True)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}


def assert_same_run(cli, folder, other):
    for name in ("latest.pt", "model_best.pt"):
        a, b = load(Path(folder, name)), load(Path(other, name))
        assert (a["epoch"], a["best_score"], a["scaler"]) == (
            b["epoch"],
            b["best_score"],
            b["scaler"],
        )
        torch.testing.assert_close(a["state_dict"], b["state_dict"], rtol=0, atol=0)
        torch.testing.assert_close(a["optimizer"]["state"], b["optimizer"]["state"], rtol=0, atol=0)
    logs = [[entry | dict.fromkeys(TIMINGS) for entry in cli.log(run)] for run in (folder, other)]
    assert logs[0] == logs[1]


def test_a_checkpoint_loads_without_memopt(cli, quick):
    cli.ok("train", *quick[:-2], "--depth", 18, "--n-epochs", 1, "--lr", 0.001)
    saved = load("checkpoints/latest.pt")
    torchvision.models.resnet18(num_classes=3).load_state_dict(saved["state_dict"])
    assert (saved["format_version"], saved["epoch"]) == (1, 1)
    assert saved["classes"] == ["blue", "green", "red"]
    assert all(t.is_cpu and t.is_contiguous() for t in saved["state_dict"].values())


def test_each_epoch_the_latest_and_the_best_are_kept(cli, quick, monkeypatch):
    """Of equal scores the lowest loss is the best, also across a resume."""
    results = iter([(50, 0.1), (80, 0.9), (80, 0.5), (80, 0.6), (80, 0.4), (70, 0.1)])
    monkeypatch.setattr(Trainer, "test", lambda _: dict(zip(("top1", "loss"), next(results))))
    cli.ok("train", *quick, "--n-epochs", 3)
    cli.ok("train", *quick, "--n-epochs", 6, "--resume", "checkpoints")
    assert [entry["epoch"] for entry in cli.log() if entry["best"]] == [1, 2, 3, 5]
    files = contents("checkpoints")
    assert files.pop("model_best.pt") == files["model_5.pt"]
    assert files.pop("latest.pt") == files["model_6.pt"]
    assert set(files) == {"log.jsonl", *(f"model_{epoch}.pt" for epoch in range(1, 7))}


def test_a_latest_that_links_to_an_epoch_does_not_overwrite_it(cli, quick):
    cli.ok("train", *quick, "--n-epochs", 1)
    os.remove("checkpoints/latest.pt")
    os.symlink("model_1.pt", "checkpoints/latest.pt")
    cli.ok("train", *quick, "--resume", "checkpoints")
    assert [load(f"checkpoints/{name}.pt")["epoch"] for name in ("model_1", "latest")] == [1, 2]


def test_a_run_killed_while_saving_resumes_to_equal_an_unbroken_one(cli, python, quick):
    flags = [*quick, *NOISY, "--n-epochs", 4]
    cli.ok("train", *flags, "--save", "whole")
    killed = python("-c", KILLED_WHILE_SAVING, "train", *flags, "--save", "killed")
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert load("killed/latest.pt")["epoch"] == 1
    cli.ok("train", "--resume", "killed", *NOISY, "--n-threads", 0)
    assert_same_run(cli, "whole", "killed")
    assert not list(Path("killed").glob("*.partial"))


@pytest.mark.parametrize("precision", ["single", "half"])
def test_a_resume_keeps_the_settings_across_a_cut_a_move_and_workers(cli, quick, precision):
    flags = [*quick, *NOISY, "--lr", 0.05, "--epoch-number", 28, "--precision", precision]
    cli.ok("train", *flags, "--n-epochs", 32, "--save", "whole")
    cli.ok("train", *flags, "--n-epochs", 30, "--save", "part")
    cli.ok("train", "--resume", "part", *NOISY, "--n-epochs", 32, "--save", "to", "--n-threads", 1)
    assert_same_run(cli, "whole", "to")
    assert cli.log("to")[-1]["lr"] == pytest.approx(0.005)


def test_flags_given_on_resume_win(cli, quick):
    cli.ok("train", *quick)
    resume = ["train", "--resume", "checkpoints", *TINY, "--n-threads", 0]
    assert "raise --n-epochs" in cli.ok(*resume).err
    result = cli.ok(*resume, "--n-epochs", 3, "--lr", 0.5, "--momentum", 0.5, "--reset-classifier")
    assert "--reset-classifier is skipped on resume" in result.err
    (group,) = load("checkpoints/latest.pt")["optimizer"]["param_groups"]
    assert (group["lr"], group["momentum"]) == (0.5, 0.5)
    assert "use --retrain" in cli.error(*resume, "--dataset", "cifar10")


def test_a_factory_with_a_reset_classifier_resumes(cli, quick):
    factory = ["--net-type", "resnet.nets:two_outputs"]
    cli.ok("train", *quick, *factory, "--reset-classifier")
    cli.ok("train", *quick, *factory, "--resume", "checkpoints", "--n-epochs", 3)
    assert load("checkpoints/model_3.pt")["state_dict"]["5.bias"].shape == (3,)


def test_a_checkpoint_cannot_choose_code_to_run(cli, quick):
    cli.ok("train", *quick)
    assert "was built by resnet.nets:tiny" in cli.error("train", "--resume", "checkpoints")


def test_no_run_overwrites_another(cli, quick):
    cli.ok("train", *quick)
    cli.ok("train", *quick, "--save", "twin")
    before = contents("checkpoints")
    assert "already holds a run" in cli.error("train", *quick)
    longer = ["train", *quick, "--n-epochs", 3, "--save", "checkpoints", "--resume"]
    assert "holds another run" in cli.error(*longer, "twin")
    assert "already reaches epoch 2" in cli.error(*longer, "checkpoints/model_1.pt")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDS_THE_LOCK], **pipes) as other:
        other.stdout.readline()
        assert "Another run is saving" in cli.error(*longer, "checkpoints")
    assert contents("checkpoints") == before


def test_a_truncated_checkpoint_points_to_the_one_before(cli, quick):
    cli.ok("train", *quick)
    os.truncate("checkpoints/latest.pt", 2000)
    message = cli.error("train", *quick, "--resume", "checkpoints")
    assert "latest.pt is truncated" in message
    assert message.endswith("Try resuming from checkpoints/model_2.pt.")
    cli.ok("train", *quick, "--resume", "checkpoints/model_2.pt", "--n-epochs", 3)
    assert load("checkpoints/latest.pt")["epoch"] == 3


def test_a_run_killed_after_its_first_file_resumes(cli, quick):
    cli.ok("train", *quick, "--save", "whole")
    os.mkdir("killed")
    shutil.copy("whole/model_1.pt", "killed")
    cli.ok("train", *quick, "--resume", "killed")
    assert_same_run(cli, "whole", "killed")


def test_a_full_disk_loses_nothing(cli, quick, monkeypatch):
    cli.ok("train", *quick)
    before = contents("checkpoints")

    def fsync(descriptor):
        if list(Path("checkpoints").glob(".model_3.pt.*")):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    message = cli.error("train", *quick, "--resume", "checkpoints", "--n-epochs", 3)
    assert "model_3.pt: No space left" in message
    assert contents("checkpoints") == before
    assert not list(Path("checkpoints").glob("*.partial"))


def test_other_formats_are_refused(cli, quick):
    cli.ok("train", *quick)
    saved = load("checkpoints/latest.pt")
    torch.save(saved | {"format_version": 2}, "newer.pt")
    torch.save(saved["state_dict"], "bare.pt")
    torch.save({key: value for key, value in saved.items() if key != "optimizer"}, "cut.pt")
    assert "format version 2" in cli.error("train", "--resume", "newer.pt")
    assert "not a memopt checkpoint" in cli.error("train", "--resume", "bare.pt")
    assert "incomplete checkpoint" in cli.error("train", "--resume", "cut.pt")


def test_two_processes_train_test_and_resume(cli, python, quick, photos):
    (photos / "train" / "red" / "broken.jpg").touch()
    Path("twice.py").write_text(TRAINS_AND_RESUMES)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    result = python(*launch, "twice.py", port, *quick, *NOISY, "--n-epochs", 3)
    assert result.returncode == 0, result.stderr
    assert [result.stdout.count(f"Epoch {epoch}/3") for epoch in (1, 2)] == [1, 2]
    assert_same_run(cli, "whole", "resumed")
    last = cli.log("whole")[-1]
    assert last["skipped_images"] == 1
    assert len(load("whole/latest.pt")["random_state"]) == 2
    # Nine images do not divide between two processes, yet each counts once.
    alone = cli.ok("train", "--resume", "whole", *NOISY, "--test-only", "--n-threads", 0).out
    assert f"loss {last['val_loss']:.3f}  top-1 {last['val_top1']:.2f}%" in alone


def epochs_kept():
    return sorted(int(path.stem[6:]) for path in Path("checkpoints").glob("model_[0-9].pt"))


@pytest.mark.parametrize(("keep", "kept"), [(0, []), (2, [3, 4]), (9, [1, 2, 3, 4])])
def test_keep_leaves_what_resuming_and_the_best_model_need(cli, quick, keep, kept):
    cli.ok("train", *quick, "--n-epochs", 3, "--keep", keep)
    cli.ok("train", *quick, "--n-epochs", 4, "--resume", "checkpoints")
    assert epochs_kept() == kept
    cli.ok("train", *quick, "--n-epochs", 4, "--save", "whole")
    for name in ("latest.pt", "model_best.pt"):
        ours, whole = (
            load(f"{folder}/{name}")["state_dict"] for folder in ("checkpoints", "whole")
        )
        torch.testing.assert_close(ours, whole, rtol=0, atol=0)


def test_keep_deletes_only_this_runs_own_files(cli, quick):
    cli.ok("train", *quick, "--save", "other")
    cli.ok("train", *quick, "--n-epochs", 7)
    os.chdir("checkpoints")
    shutil.copy("../other/model_1.pt", "model_1.pt")
    Path("model_2.pt").write_text("notes")
    shutil.move("model_3.pt", "../moved.pt")
    os.symlink("../moved.pt", "model_3.pt")
    os.symlink("model_4.pt", "favourite.pt")
    shutil.copy("model_6.pt", "model_5.pt")
    shutil.copy("model_6.pt", "model_06.pt")
    os.chdir("..")
    cli.ok("train", *quick, "--n-epochs", 8, "--resume", "checkpoints", "--keep", 1)
    assert epochs_kept() == [1, 2, 3, 4, 5, 8]
    assert Path("checkpoints/model_06.pt").exists() and Path("moved.pt").exists()


def test_keep_spares_the_best_epoch_if_model_best_is_not_it(cli, quick, monkeypatch):
    monkeypatch.setattr(Training, "_is_best", lambda self, _: not self.history)
    cli.ok("train", *quick)
    Path("checkpoints/model_best.pt").write_text("damaged")
    cli.ok("train", *quick, "--n-epochs", 3, "--resume", "checkpoints", "--keep", 1)
    assert epochs_kept() == [1, 3]
