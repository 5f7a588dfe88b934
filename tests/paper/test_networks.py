import pytest
import torch

from model import Encoder, Muon, PreActBlock, cosine


def test_preact18_has_the_published_size():
    assert sum(p.numel() for p in Encoder("preact18").backbone.parameters()) == 11_167_040


@pytest.mark.parametrize(
    ("arch", "features", "head"),
    [
        ("small", 256, [512, 128]),
        ("preact18", 512, [2048, 1024]),
        ("resnet50", 2048, [4096, 4096]),
        ("mlp", 256, [256, 256, 128]),
    ],
)
def test_each_architecture_has_its_head(arch, features, head):
    model = Encoder(arch)
    assert model.backbone(torch.rand(2, 3, 32, 32)).shape == (2, features)
    assert [m.out_features for m in model.head if isinstance(m, torch.nn.Linear)] == head


def test_an_output_batchnorm_centres_the_untrained_output():
    z = Encoder("small", output_bn=True)(torch.rand(8, 3, 16, 16))
    assert z.mean(dim=0).abs().max() < 1e-5


def test_the_rate_rises_linearly_and_then_follows_torchs_cosine():
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1)
    schedule = cosine(optimizer, 20, warmup=0.2)
    plain = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1)
    torchs = torch.optim.lr_scheduler.CosineAnnealingLR(plain, 16)

    def rates(optimizer, schedule, steps):
        for _ in range(steps):
            yield schedule.get_last_lr()[0]
            optimizer.step()
            schedule.step()

    expected = [0.025, 0.05, 0.075, 0.1, *rates(plain, torchs, 16)]
    assert list(rates(optimizer, schedule, 20)) == pytest.approx(expected)


def test_a_block_can_widen_without_a_stride():
    assert PreActBlock(16, 32, 1)(torch.rand(2, 16, 4, 4)).shape == (2, 32, 4, 4)


def test_muon_steps_each_parameter_group_at_its_own_rate():
    first, second = (torch.zeros(3, requires_grad=True) for _ in range(2))
    optimizer = Muon([{"params": [first]}, {"params": [second], "lr": 0.3}], lr=0.1)
    (first + second).sum().backward()
    optimizer.step()
    assert [first.norm().item(), second.norm().item()] == pytest.approx([0.1, 0.3])
