"""The papers' data sets, as small archives and trees in their published formats."""

import bz2
import functools
import gzip
import hashlib
import http.server
import io
import pickle
import re
import shutil
import socket
import struct
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from helpers import (
    QUICK,
    ROOT,
    finish,
    refusal,
    save_folder,
    start,
    textures,
    took_a_step,
    train,
    weights,
)
from PIL import Image
from torchvision import datasets

import data
import train_ssl
from plumbing import downloads

X, _ = textures(520, side=32)
Y = np.arange(520) % 10


@pytest.fixture
def server(monkeypatch):
    """A loopback server of the folder served/, which counts its requests."""
    Path("served").mkdir()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            requests.append(self.path)

    handler = functools.partial(Handler, directory=Path("served").resolve())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd:
        httpd.handle_error = lambda *args: None  # torchvision hangs up on its first request
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(downloads, "MIRROR", f"http://127.0.0.1:{httpd.server_port}/mirror/")
        yield f"http://127.0.0.1:{httpd.server_port}/", requests
        httpd.shutdown()


def md5(content):
    return hashlib.md5(content).hexdigest()


def serve(name, content):
    Path("served", name).write_bytes(content)
    return md5(content)


# Each of these writes a data set's files, and returns what points torchvision's class at them.


def cifar(source, url, n=20):
    label = "labels" if source is datasets.CIFAR10 else "fine_labels"
    batch = {"data": X[:n].transpose(0, 3, 1, 2).reshape(n, -1), label: Y[:n].tolist()}
    names = {source.meta["key"]: [f"class{i}" for i in range(10)]}
    train, test, meta = source.train_list[0][0], source.test_list[0][0], source.meta["filename"]
    small = {key: value[:20] for key, value in batch.items()}
    files = {train: pickle.dumps(batch), test: pickle.dumps(small), meta: pickle.dumps(names)}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(f"{source.base_folder}/{name}")
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return {
        "url": url + source.filename,
        "tgz_md5": serve(source.filename, buffer.getvalue()),
        "train_list": [[train, md5(files[train])]],
        "test_list": [[test, md5(files[test])]],
        "meta": source.meta | {"md5": md5(files[meta])},
    }


def mnist(source, url):
    resources = []
    for name, _ in source.resources:
        array = X[:20, ..., 0] if "images" in name else Y[:20].astype(np.uint8)
        header = struct.pack(f">{array.ndim + 1}i", 0x800 + array.ndim, *array.shape)
        resources.append((name, serve(name, gzip.compress(header + array.tobytes()))))
    return {"mirrors": [url], "resources": resources}


def split_list(source, url, content):
    names = {split: name for split, (_, name, _) in source.split_list.items()}
    return {"split_list": {s: [url + n, n, serve(n, content)] for s, n in names.items()}}


def svhn(source, url):
    buffer, labels = io.BytesIO(), np.where(Y[:20] == 0, 10, Y[:20])  # 10 stands for the digit 0
    scipy.io.savemat(buffer, {"X": X[:20].transpose(1, 2, 3, 0), "y": labels[:, None]})
    return split_list(source, url, buffer.getvalue())


def usps(source, url):
    lines = [
        f"{y + 1} " + " ".join(f"{i + 1}:{(v + 0.5) / 127.5 - 1}" for i, v in enumerate(x.flat))
        for x, y in zip(X[:20, :16, :16, 0], Y[:20], strict=True)
    ]
    return split_list(source, url, bz2.compress("\n".join(lines).encode()))


PUBLISHED = {
    "cifar10": (datasets.CIFAR10, cifar, X[:20]),
    "cifar100": (datasets.CIFAR100, cifar, X[:20]),
    "svhn": (datasets.SVHN, svhn, X[:20]),
    "mnist": (datasets.MNIST, mnist, X[:20, ..., :1]),
    "fashion-mnist": (datasets.FashionMNIST, mnist, X[:20, ..., :1]),
    "usps": (datasets.USPS, usps, X[:20, :16, :16, :1]),
}


def publish(name, url, monkeypatch):
    source, write, pixels = PUBLISHED[name]
    for attribute, value in write(source, url).items():
        monkeypatch.setattr(source, attribute, value)
    return pixels


def load(name, size=32):
    return data.load(name, train_ssl.parse_args(["--dataset", name, "--image-size", str(size)]))


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_failed_download_gets_one_line_and_the_next_gives_the_data(name, server, monkeypatch):
    url, requests = server
    pixels = publish(name, url, monkeypatch)
    files = {file: file.read_bytes() for file in Path("served").iterdir()}
    for spoil in lambda file: file.write_bytes(files[file][:-20]), Path.unlink:
        for file in files:
            spoil(file)
        assert f"download of {name} failed" in refusal("train_ssl", "--dataset", name)
        assert not list(Path("datasets").glob("[!.]*"))
    for file, content in files.items():
        file.write_bytes(content)

    dataset = load(name, pixels.shape[1])
    names = {"fashion-mnist": datasets.FashionMNIST.classes}.get(name, list("0123456789"))
    for split in dataset.train, dataset.test:
        assert (split.x.permute(0, 2, 3, 1).numpy() == pixels).all()
        assert [dataset.classes[y].removeprefix("class") for y in split.y] == names * 2
    requests.clear()
    assert torch.equal(load(name, pixels.shape[1]).train.x, dataset.train.x) and not requests


def test_a_truncated_file_that_torchvision_would_trust_is_fetched_again(server, monkeypatch):
    publish("usps", server[0], monkeypatch)
    Path("datasets").mkdir()
    Path("datasets/usps.bz2").write_bytes(Path("served/usps.bz2").read_bytes()[:99])
    assert len(load("usps").train) == 20


@pytest.mark.parametrize(("name", "place"), [("cifar10", "."), ("mnist", "MNIST/raw")])
def test_an_archive_that_the_user_brought_is_not_downloaded(name, place, server, monkeypatch):
    publish(name, server[0], monkeypatch)
    shutil.copytree("served", Path("datasets", place))
    assert len(load(name).train) == 20 and not server[1]


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
@pytest.mark.parametrize("sound", [True, False])
def test_cifar_comes_from_the_mirror_if_that_is_sound(name, sound, server, monkeypatch, capsys):
    publish(name, server[0], monkeypatch)
    archive = PUBLISHED[name][0].filename
    Path("served/mirror").mkdir()
    content = Path("served", archive).read_bytes()
    Path("served/mirror", archive).write_bytes(content if sound else content + bytes(8))
    assert len(load(name).train) == 20
    assert server[1][0] == f"/mirror/{archive}" and (f"/{archive}" in server[1]) == (not sound)
    said = capsys.readouterr().out
    assert re.search(r"100(\.0)?%", said)  # progress, though in a pipe
    assert (f"fetch {downloads.MIRROR}{archive} by hand" in said) == (not sound)


def test_a_mirror_that_refuses_is_named_with_its_answer(server, monkeypatch, capsys):
    publish("cifar10", server[0], monkeypatch)
    assert len(load("cifar10").train) == 20
    assert "the mirror failed (HTTP Error 404" in capsys.readouterr().out


def test_of_two_that_start_together_one_downloads(server, monkeypatch, capsys):
    publish("mnist", server[0], monkeypatch)
    with ThreadPoolExecutor(2) as pool:
        assert [len(dataset.train) for dataset in pool.map(load, ["mnist"] * 2)] == [20, 20]
    assert capsys.readouterr().out.count("downloading") == 1


def test_torchrun_trains_preact18_on_a_downloaded_cifar10(server):
    Path("wrapper.py").write_text(
        "import runpy, sys, torchvision\n"
        f"for key, value in {cifar(datasets.CIFAR10, server[0])}.items():\n"
        "    setattr(torchvision.datasets.CIFAR10, key, value)\n"
        f"sys.path.insert(0, {str(ROOT)!r})\n"
        "from plumbing import downloads\n"
        f"downloads.MIRROR = {downloads.MIRROR!r}\n"
        f"runpy.run_path({str(ROOT / 'train_ssl.py')!r}, run_name='__main__')\n"
    )
    flags = ["--dataset", "cifar10", "--tau", "0.5", "--epochs", "1"]
    done = finish(start(Path("wrapper").resolve(), *flags, processes=1))
    assert done.returncode == 0 and "preact18" in done.stdout, done.stderr
    assert weights("runs/ssl-cifar10-epochs=1")["head.3.weight"].shape == (1024, 2048)
    assert took_a_step("runs/ssl-cifar10-epochs=1")


def listed(folder, list_name, names, labels, prefix="", images=X):
    for name, image in zip(names, images, strict=False):
        (path := Path("datasets", folder, prefix, name)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    lines = [f"{name} {label}\r\n" for name, label in zip(names, labels, strict=True)]
    Path("datasets", folder, list_name).write_text("".join(lines) + "\r\n")


def test_digits_are_four_domains_or_their_union(server, monkeypatch):
    for name in "svhn", "mnist", "usps":
        publish(name, server[0], monkeypatch)
    for split in "mnist_m_train", "mnist_m_test":
        names = [f"{i}.png" for i in range(20)]
        listed("mnist_m", f"{split}_labels.txt", names, Y[:20], split, images=X[20:])
    assert (load("mnist-m").train.x.permute(0, 2, 3, 1).numpy() == X[20:40]).all()
    assert load("digits").train.y.tolist() == Y[:80].tolist()
    result = train("train_uda", "--dataset", "digits", *QUICK)
    assert len(result["pairs"]) == 12 and "mnist-m->svhn" in result["pairs"]


def test_imagenet100_is_the_first_hundred_classes_and_trains_resnet50():
    counts = {f"{split}/n{i:08}": 1 for split in ("train", "val") for i in reversed(range(102))}
    save_folder("datasets/imagenet", counts, ".JPEG")
    flags = ["--dataset", "imagenet100", "--limit", 8, "--batch-size", 4, "--epochs", 1]
    result = train("train_ssl", *flags)
    assert result["classes"] == [f"n{i:08}" for i in range(100)] and result["test_size"] == 100
    assert result["linear_top5"] >= result["linear"] and result["args"]["image_size"] == 64
    assert weights()["head.3.weight"].shape == (4096, 4096) and took_a_step()


def test_domainnet_takes_its_labels_from_the_lists_and_trains_resnet50():
    for domain in "clipart", "painting", "real", "sketch":
        for split in "train", "test":
            labels = [0, 344] if (domain, split) == ("painting", "train") else [0, 327, 344]
            names = [f"{domain}/class {label}/{split}.jpg" for label in labels]
            listed("domainnet", f"{domain}_{split}.txt", names, labels, images=X[3 * len(split) :])
    painting = load("domainnet-painting")
    assert (painting.train.y.tolist(), painting.test.y.tolist()) == ([0, 344], [0, 327, 344])
    assert len(load("domainnet").train) == 11 and len(painting.classes) == 345
    result = train("train_uda", "--dataset", "domainnet", "--batch-size", 4, "--epochs", 1)
    assert len(result["pairs"]) == 12 and result["args"]["arch"] == "resnet50" and took_a_step()


def test_a_silent_server_gives_way_to_cifars_own_host_or_to_one_line(server, monkeypatch):
    for name in "cifar10", "mnist":
        publish(name, server[0], monkeypatch)
    with socket.create_server(("127.0.0.1", 0)) as silent:  # it listens, and never answers
        address = f"http://127.0.0.1:{silent.getsockname()[1]}/"
        monkeypatch.setattr(downloads, "TIMEOUT", 1)
        monkeypatch.setattr(downloads, "MIRROR", address)
        monkeypatch.setattr(datasets.MNIST, "mirrors", [address])
        assert len(load("cifar10").train) == 20
        assert "timed out" in refusal("train_ssl", "--dataset", "mnist")
    assert socket.getdefaulttimeout() is None
