"""Every path that touches a device, on a stand-in for one."""

import numpy as np
import pytest
from helpers import SCRIPTS, TINY, finish, on_images, start
from torch.utils import backend_registration


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch has no devices written in Python",
)
def test_no_tensor_is_misplaced_none_is_float64_and_no_step_copies_or_waits():
    np.savez("t.npz", x_train=np.random.default_rng(0).random((40, 5)), y_train=np.arange(40) % 2)
    on = {s: " ".join(map(str, [s, *on_images(s), *TINY, "--limit", 16])) for s in SCRIPTS}
    training = [
        *(f"{on[script]} --out {script}" for script in SCRIPTS),
        f"{on['train_sup']} --recipe fast --arch pooled --width 8",
        f"{on['train_ssl']} --recipe photos --arch halves --width 8",
        f"{on['train_ssl']} --views simsiam+dacl --loss infonce --init train_sup",
        f"{on['train_noisy']} --loss gce --views dacl+ --arch small --width 256",
        f"{on['train_uda']} --head linear --views gaussian",
        "train_ssl --dataset t.npz --recipe fast --width 8 --epochs 2 --out table",
    ]
    others = [
        f"{on['train_ssl']} --epochs 0",
        "probe --checkpoint train_noisy --export f.npz",
        "probe --checkpoint train_ssl --predict b.npz --out 1.csv",
        "probe --checkpoint train_uda --predict b.npz --source a --out 2.csv",
        "probe --checkpoint table --predict t.npz --out 3.csv",
    ]
    done = finish(start("tests/machines/stand_in", *training, *others))
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("| standin, ") == 2 * len(training) + 1
    assert done.stdout.count("continuing") == len(training)
    assert done.stdout.count("predictions are in") == 3
