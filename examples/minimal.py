"""Zero-mean regularised spectral contrastive learning (Zhou et al., ICLR 2024), in one piece.

Paste it into a file or a notebook cell, and run it. It learns features of Fashion-MNIST without
its labels, in about a minute on two cores. Lines marked YOURS are those to change for your data.
"""

import math

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

TAU = 0.5  # the zero-mean regularisation; 0 is the plain spectral loss
MU = 10.0  # the weight of the push against the pull
EPOCHS, BATCH_SIZE, LR = 8, 128, 0.3  # YOURS: a batch must not exceed the number of images
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(train: bool, count: int) -> tuple[Tensor, Tensor]:
    """YOURS: images as N x channels x side x side floats in 0 to 1, and N labels for the test."""
    data = torchvision.datasets.FashionMNIST("datasets", train=train, download=True)
    return data.data[:count, None].to(DEVICE) / 255, data.targets[:count].to(DEVICE)


def networks() -> tuple[nn.Module, nn.Module]:
    """A backbone, whose features we keep, and a head, whose output only the loss sees."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in (1, 32, 2), (32, 64, 2), (64, 128, 2):  # YOURS: 3 for colour
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    # YOURS: any module that gives N x features, with that number in place of the head's first 128.
    backbone = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    head = nn.Sequential(nn.Linear(128, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 64))
    return backbone.to(DEVICE), head.to(DEVICE)


def view(images: Tensor) -> Tensor:
    """Each image cropped, mirrored and dimmed at random. YOURS: changes that keep its meaning."""

    def uniform(low: float, high: float) -> Tensor:
        return torch.empty(len(images), device=images.device).uniform_(low, high)

    side = uniform(0.6, 1)  # of the crop, as a share of the image's
    transform = images.new_zeros(len(images), 2, 3)
    transform[:, 0, 0] = side * uniform(-1, 1).sign()  # a negative width mirrors
    transform[:, 1, 1] = side
    transform[:, 0, 2] = (1 - side) * uniform(-1, 1)  # the crop's centre
    transform[:, 1, 2] = (1 - side) * uniform(-1, 1)
    grid = F.affine_grid(transform, list(images.shape), align_corners=False)
    crops = F.grid_sample(images, grid, align_corners=False)
    return (crops * uniform(0.6, 1.4).view(-1, 1, 1, 1)).clamp(0, 1)


def spectral_loss(z1: Tensor, z2: Tensor, tau: float, mu: float) -> Tensor:
    """The spectral loss (Table 7). Rows i of z1 and z2 embed two views of sample i."""
    z = F.normalize(torch.cat([z1, z2]).float(), dim=1)  # in fp16, a row of zeros would give NaN
    cosine = z @ z.T  # 2N x 2N
    sample = torch.arange(len(z1), device=z.device).repeat(2)
    pull = cosine[sample[:, None] == sample].mean()  # the views of one sample
    push = (cosine + tau).square().mean()  # all pairs; "+ tau" is the paper's idea
    return -2 * pull + mu * push  # tau also adds the constant mu * tau**2


@torch.no_grad()
def knn_accuracy(
    backbone: nn.Module, x: Tensor, y: Tensor, x_test: Tensor, y_test: Tensor
) -> float:
    """The percentage of test images whose 20 nearest training images vote for the right label."""
    backbone.eval()
    f, f_test = (torch.cat([backbone(part) for part in s.split(256)]) for s in (x, x_test))
    backbone.train()
    nearest = (F.normalize(f_test, dim=1) @ F.normalize(f, dim=1).T).topk(20).indices
    return 100 * (y[nearest].mode().values == y_test).float().mean().item()


def main() -> None:
    torch.manual_seed(0)
    (x, y), (x_test, y_test) = load(train=True, count=8000), load(train=False, count=2000)
    backbone, head = networks()
    model = nn.Sequential(backbone, head)
    # Give BatchNorm the data's statistics, so that the untrained network gets a fair test.
    torch.optim.swa_utils.update_bn(x.split(256), backbone)
    print(f"kNN accuracy before: {knn_accuracy(backbone, x, y, x_test, y_test):.1f}%")

    batches = len(x) // BATCH_SIZE
    steps = EPOCHS * batches

    def rate(step: int) -> float:
        """Cosine decay, with a warm-up over the first tenth."""
        return min(10 * (step + 1) / steps, 1) * (1 + math.cos(math.pi * step / steps)) / 2

    optimizer = torch.optim.SGD(model.parameters(), LR, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    for epoch in range(EPOCHS):
        for rows in torch.randperm(len(x), device=DEVICE).split(BATCH_SIZE)[:batches]:
            z1, z2 = model(view(x[rows])), model(view(x[rows]))
            loss = spectral_loss(z1, z2, tau=TAU, mu=MU)
            optimizer.zero_grad()
            loss.backward()
            # Not in the paper. Like the warm-up, it keeps tau's first steps from collapsing z.
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch + 1}/{EPOCHS}  loss {loss.item():.3f}")

    print(f"kNN accuracy after: {knn_accuracy(backbone, x, y, x_test, y_test):.1f}%")


if __name__ == "__main__":
    main()
