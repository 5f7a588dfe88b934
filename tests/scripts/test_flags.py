import importlib
import re
from pathlib import Path

import pytest
import torch
from helpers import SCRIPTS, refusal, run, save_images
from torch.distributed.run import parse_args as torchrun_args

import train_ssl
import train_uda
from plumbing import devices


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("train_ssl --dataset cifar", "cifar10, cifar100"),
        ("train_ssl --dataset missing/folder", "missing/folder"),
        ("train_ssl --dataset table.csv", "an .npz file"),
        ("train_ssl --tau -1", "--tau"),
        ("train_ssl --tau nan", "--tau"),
        ("train_ssl --lr 1e39", "--lr"),
        ("train_ssl --dataset ~nobody-here/a", "~nobody-here/a"),
        ("train_ssl --limit 256 --arch mlp --width 1000000000000", "out of memory"),
        ("train_ssl --epochs ten", "--epochs"),
        ("train_ssl --batch-size 1", "--batch-size"),
        ("train_ssl --batch-size 256 --limit 100", "--batch-size 256"),
        ("train_ssl --image-size 4096", "--limit or a lower --image-size"),
        ("train_ssl --device cuda", "--device cpu"),
        ("train_ssl --unknown", "--unknown"),
        ("train_sup --loss infonce --tau 1", "--tau"),
        ("train_noisy --noise 1.5", "--noise"),
        ("train_uda --loss ce", "--source"),
        ("train_uda --source mnist", "demo-original"),
        ("train_uda --dataset cifar10", "--domains"),
        ("train_uda --domains mnist mnist", "--domains"),
        ("train_uda --dataset cifar10 --domains mnist usps", "not both"),
        ("train_ssl --dataset mnist-m", "mnist_m.tar.gz"),
        ("train_ssl --dataset imagenet100", "image-net.org"),
        ("train_uda --dataset domainnet", "clipart_train.txt"),
        ("probe", "--checkpoint"),
        ("probe --checkpoint nowhere", "nowhere"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(command, words):
    assert words in refusal(*command.split())
    assert not list(Path().iterdir())


@pytest.mark.parametrize("script", [*SCRIPTS, "probe"])
def test_every_flag_shows_its_default_and_passes_through_torchrun(script):
    options = run(script, "--help").stdout.split("options:")[1]
    for entry in re.split(r"\n  (?=--)", options)[1:]:
        flag = entry.split()[0].rstrip(",")
        assert "(default:" in entry or flag == "--checkpoint"
        assert torchrun_args(["script.py", flag, "1"]).training_script_args == [flag, "1"]


@pytest.mark.parametrize(
    ("dataset", "recipe"),
    [
        ("demo", ("small", 32, 256, 10, True)),
        ("cifar100", ("preact18", 32, 512, 200, True)),
        ("svhn", ("preact18", 32, 512, 200, False)),
        ("domainnet-real", ("resnet50", 64, 1536, 200, True)),
    ],
)
def test_a_data_set_brings_its_recipe(dataset, recipe):
    args = train_ssl.parse_args(["--dataset", dataset])
    assert (args.arch, args.image_size, args.batch_size, args.epochs, args.flip) == recipe


@pytest.mark.parametrize("native", [True, False])
def test_auto_takes_bf16_only_where_the_hardware_has_it(native, monkeypatch):
    def supported(including_emulation=True):
        return native or including_emulation

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", supported)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    chosen = [devices.precision("auto", torch.device(name)) for name in ("cuda", "cpu", "mps")]
    assert chosen == (["bf16", "bf16", "fp32"] if native else ["fp16", "fp32", "fp32"])


@pytest.mark.parametrize(
    ("script", "flag", "cause", "remedy"),
    [
        ("train_ssl", "--temperature 0.1", "--loss spectral", "--loss infonce"),
        ("train_ssl", "--alpha 0.5", "--views simsiam", "--views dacl"),
        ("train_ssl", "--rho 0.5", "--views dacl", "--views dacl+"),
        ("train_ssl", "--no-flip", "--views dacl", "--views simsiam+dacl"),
        ("train_sup", "--width 8", "--arch small", "--arch mlp"),
        ("train_noisy", "--tau 0.1", "--loss ce", "--loss infonce"),
    ],
)
def test_a_flag_without_effect_gets_a_warning(script, flag, cause, remedy, capsys):
    for other in cause, remedy:
        importlib.import_module(script).parse_args(f"{flag} {other}".split())
    name = flag.split()[0].replace("--no-", "--")
    assert capsys.readouterr().err == f"warning: {name} has no effect with {cause}\n"


def test_flips_are_off_if_any_domain_has_digits():
    args = train_uda.parse_args(["--domains", "demo", "usps"])
    assert (args.arch, args.flip) == ("small", False)
    assert train_uda.parse_args(["--dataset", "digits", "--flip"]).flip


def test_two_experiments_never_share_a_default_folder():
    def out(command):
        script, *flags = command.split()
        return importlib.import_module(script).parse_args(flags).out

    Path("sub").mkdir()
    commands = [
        *SCRIPTS,
        "train_ssl --tau 0",
        "train_ssl --no-flip",
        f"train_ssl --dataset {save_images('demo.npz')}",
        f"train_ssl --dataset {save_images('sub/demo.npz')}",
        f"train_ssl --dataset {save_images('$(x);..npz')}",
        "train_uda --domains demo-synthetic demo-original",
    ]
    names = [out(command) for command in commands]
    assert len(set(names)) == len(commands)
    assert all(re.fullmatch(r"runs/[\w.=+-]+", name) for name in names)
    assert out("train_ssl --tau 0.5 --epochs 10 --device cpu --compile") == "runs/ssl-demo"


def test_help_begins_with_the_method_and_shows_the_recipes_values():
    text = " ".join(run("train_noisy", "--help").stdout.split("options:")[1].split())
    assert re.findall(r"--[a-z]+", text)[1:4] == ["--tau", "--mu", "--noise"]
    assert "(default: 256 for the demo, 512 for CIFAR)" in text and "None" not in text
