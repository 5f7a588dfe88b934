"""--compile, on the scripts themselves. torch traces the step as always, but builds no kernels."""

from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import SCRIPTS, interrupted_after, on_images, run, same_weights, took_a_step, train

import train_ssl
from model import Encoder, PreActBlock


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that torch.compile has traced. A break or a second compilation adds one."""
    traced, real = [], torch.compile

    def backend(graph, inputs):
        traced.append(graph)
        return graph.forward

    def compile(function, *, mode):
        assert mode is None  # CUDA graphs are for a GPU
        return real(function, backend=backend)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", compile)
    return traced


@pytest.mark.parametrize(
    ("script", "more"),
    [
        *((script, "--eval-every 1") for script in SCRIPTS[:3]),
        ("train_uda", "--arch small"),
        ("train_uda", "--loss ce --source a --views gaussian"),
        ("train_noisy", "--loss gce --views dacl+"),
        ("train_ssl", "--loss infonce --views simsiam+dacl"),
    ],
)
def test_the_step_is_one_graph_through_all_epochs_and_evaluations(script, more, graphs):
    train(script, *on_images(script), *more.split(), "--compile")
    (graph,) = graphs
    assert graph.code.count("conv2d(") >= 8 and "rand" in graph.code  # both passes, and the views


def test_a_block_of_the_papers_network_is_one_graph(graphs):
    torch.compile(PreActBlock(4, 8, 2), mode=None)(torch.rand(2, 4, 4, 4))
    assert len(graphs) == 1


def test_in_mixed_precision_the_compiled_backward_pass_is_the_eager_one(monkeypatch):
    """torch.compile must not carry the network's autocast over to the loss's gradient."""
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    flags = [*on_images("train_ssl"), "--precision", "bf16", "--views", "binary"]
    flags += ["--arch", "mlp", "--depth", 1, "--width", 8]
    train("train_ssl", *flags, out="eager")
    train("train_ssl", *flags, "--compile", out="compiled")
    assert same_weights("eager", "compiled") and took_a_step("compiled")


def test_a_print_in_criterion_runs_at_every_step(graphs, monkeypatch, capsys):
    def criterion(z1, z2, args, real=train_ssl.criterion):
        print("embeddings of", list(z1.shape))
        return real(z1, z2, args)

    monkeypatch.setattr(train_ssl, "criterion", criterion)
    train_ssl.main([*map(str, on_images("train_ssl")), "--views", "gaussian", "--compile"])
    assert capsys.readouterr().out.count("embeddings of [16, 128]") == 2 * 4 and graphs


def test_a_checkpoint_from_compile_opens_and_continues_without_it(graphs):
    flags = [*on_images("train_ssl"), "--views", "gaussian", "--out", "out"]
    with interrupted_after(1):
        run("train_ssl", *flags, "--compile")
    Encoder("pooled", width=32).load_state_dict(torch.load(Path("out/checkpoint.pt"))["model"])
    assert "after epoch 1" in run("train_ssl", *flags).stdout
