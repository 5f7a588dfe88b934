import inspect

import pytest
import torch
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as reference

import augment


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pictures(side=32):
    images = torch.rand(12, 3, side, side)
    images[0] = images[0, :1]  # grey
    images[1] = images[1].round()  # pure colours, with ties between channels
    return images


def same(ours, theirs):
    torch.testing.assert_close(ours, torch.stack(theirs), atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation", "hue"])
def test_colour_jitter_equals_torchvisions(name):
    images = pictures()
    values = torch.linspace(-0.5, 0.5, 12) if name == "hue" else torch.linspace(0.6, 1.4, 12)
    theirs = getattr(reference, f"adjust_{name}")
    ours = getattr(augment, name)(images, values.view(-1, 1, 1, 1))
    same(ours, [theirs(image, v.item()) for image, v in zip(images, values, strict=True)])


def test_no_saturation_equals_torchvisions_grey():
    images = pictures()
    ours = augment.saturation(images, torch.zeros(12, 1, 1, 1))
    same(ours, [reference.rgb_to_grayscale(image, 3) for image in images])


@pytest.mark.parametrize(("side", "kernel"), [(8, 3), (32, 3), (64, 7)])
def test_blur_equals_torchvisions(side, kernel):
    images, sigmas = pictures(side), torch.linspace(0.1, 2, 12)
    theirs = [
        reference.gaussian_blur(image, [kernel] * 2, [sigma.item()] * 2)
        for image, sigma in zip(images, sigmas, strict=True)
    ]
    same(augment.blur(images, sigmas.view(-1, 1, 1, 1)), theirs)


@pytest.mark.parametrize("side", [32, 45])
def test_crop_and_flip_equal_torchvisions(side):
    images, mirror = pictures(side), torch.arange(12) % 2 == 0
    boxes = augment.random_boxes(12, side, images.device)
    theirs = []
    for image, box, mirrored in zip(images, boxes.int().tolist(), mirror, strict=True):
        cropped = reference.resized_crop(image, *box, [side, side])
        theirs.append(reference.horizontal_flip(cropped) if mirrored else cropped)
    same(augment.crop(images, boxes, mirror, out=side), theirs)


def test_boxes_are_distributed_as_torchvisions():
    ours = augment.random_boxes(4000, 32, torch.device("cpu"))
    draw, image = v2.RandomResizedCrop.get_params, torch.zeros(3, 32, 32)
    theirs = torch.tensor([draw(image, (0.2, 1), (3 / 4, 4 / 3)) for _ in range(4000)]).float()
    assert (ours[:, :2] + ours[:, 2:] <= 32).all() and (ours >= 0).all()
    torch.testing.assert_close(ours.mean(0), theirs.mean(0), atol=0.3, rtol=0)
    torch.testing.assert_close(ours.std(0), theirs.std(0), atol=0.3, rtol=0)


def test_views_are_distributed_as_torchvisions_pipeline():
    ramp = torch.linspace(0.1, 0.9, 16)
    image = torch.stack([ramp.expand(16, 16), ramp.expand(16, 16).T, torch.rand(16, 16)])
    pipeline = v2.Compose(
        [
            v2.RandomResizedCrop(16, scale=(0.2, 1)),
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(3, (0.1, 2))], p=0.5),
            v2.RandomHorizontalFlip(),
        ]
    )

    def statistics(views):
        grey = (views.std(dim=1).amax(dim=(1, 2)) < 1e-5).float().mean()
        colours, roughness = views.mean(dim=(2, 3)), views.diff(dim=3).abs().mean()
        return torch.stack([grey / 2, 5 * roughness, *colours.mean(0), *colours.std(0)])

    theirs = statistics(torch.stack([pipeline(image) for _ in range(2000)]))
    ours = statistics(augment.simsiam(image.expand(2000, -1, -1, -1)))
    torch.testing.assert_close(ours, theirs, atol=0.015, rtol=0)


def test_copies_of_one_image_come_out_different():
    views = augment.simsiam(torch.rand(1, 3, 32, 32).expand(64, -1, -1, -1))
    assert len(views.flatten(1).unique(dim=0)) == 64
    assert 0 <= views.min() <= views.max() <= 1 + 1e-6


@pytest.mark.parametrize(("flip", "share"), [(False, 0), (True, 0.5)])
def test_half_of_the_views_are_mirrored_or_none(flip, share):
    views = augment.simsiam(torch.linspace(0.1, 0.6, 16).expand(1000, 3, 16, 16), flip)
    assert (views[:, 0, 0, 0] > views[:, 0, 0, -1]).float().mean() == pytest.approx(share, abs=0.05)


@pytest.mark.parametrize("n", [2, 3, 50])
def test_a_linear_mix_has_one_partner_that_is_not_itself(n):
    for _ in range(20):
        mixed = augment.linear_mix(torch.eye(n), alpha=0.6)
        assert ((mixed > 0).sum(dim=1) == 2).all()
        assert ((mixed.diag() >= 0.6) & (mixed.diag() < 1)).all()
        torch.testing.assert_close(mixed.sum(dim=1), torch.ones(n))


def test_lambda_is_uniform_from_alpha_to_one():
    lam = augment.linear_mix(torch.eye(2000), alpha=0.6).diag()
    torch.testing.assert_close(lam.sort().values, torch.linspace(0.6, 1, 2000), atol=0.02, rtol=0)


def test_a_geometric_mix_is_a_linear_mix_of_logarithms():
    x = torch.rand(10, 3, 4, 4) + 0.01
    torch.manual_seed(1)
    geometric = augment.geometric_mix(x, 0.5)
    torch.manual_seed(1)
    torch.testing.assert_close(geometric, augment.linear_mix(x.log(), 0.5).exp())


def test_a_binary_mix_takes_a_share_rho_from_one_other_sample():
    x = torch.arange(5.0)[:, None].expand(5, 4000)
    mixed = augment.binary_mix(x, rho=0.3)
    assert all(len(row.unique()) == 2 for row in mixed)
    assert (mixed != x).float().mean(dim=1).tolist() == pytest.approx([0.3] * 5, abs=0.03)


def test_dacl_plus_gives_each_sample_one_of_the_three_mixes():
    mixed = augment.any_mix(torch.eye(900), alpha=0.5, rho=0.0)
    # A one-hot row keeps 2 entries under the linear mix, 0 under the geometric, 1 under this rho.
    assert (mixed > 0).sum(dim=1).bincount().tolist() == pytest.approx([300] * 3, abs=45)


def test_gaussian_noise_has_deviation_sigma():
    assert augment.gaussian(torch.ones(100, 100), 0.3).std() == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("name", ["gaussian", "linear_mix", "geometric_mix", "binary_mix"])
def test_a_mix_can_be_pasted_alone(name):
    scope = {"torch": torch, "Tensor": torch.Tensor}
    exec(inspect.getsource(getattr(augment, name)), scope)
    assert scope[name](torch.rand(4, 5)).shape == (4, 5)
