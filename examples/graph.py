"""Why spectral contrastive learning works, and what tau adds, on 300 points in the plane.

Run it, or open it as a notebook: each "# %%" begins a cell. docs/walkthrough.md explains it.
"""

# %% The two numbers to play with
import matplotlib.pyplot as plt
import torch
from matplotlib.collections import LineCollection
from torch import Tensor, nn

EPSILON = 0.6  # the share of the positive pairs that are drawn at random: the wrong connections
TAU = 0.6  # the zero-mean regularisation. TAU = EPSILON cancels the wrong connections exactly.

# %% Three clouds of points. Think of a cloud as a class, and of a point as a view of an image.
torch.manual_seed(0)
N = 300
cloud = torch.arange(N) // 100
turn = 2 * torch.pi * (cloud / 3 + 1 / 4)
points = 0.6 * torch.stack([turn.cos(), turn.sin()], dim=1) + 0.13 * torch.randn(N, 2)

# %% The graph. Entry (i, j) is the probability that a positive pair is made of points i and j.
clean = torch.exp(-(torch.cdist(points, points) ** 2) / (2 * 0.25**2))  # near points pair up often
for _ in range(100):  # rescale until each row sums to 1 / N, so that all points are equally common
    scale = (N * clean.sum(dim=1)).sqrt()
    clean = clean / scale[:, None] / scale[None, :]
noisy = (1 - EPSILON) * clean + EPSILON / N**2  # wrong connections join any two points alike


# %% The exact answer: the three top eigenvectors, after tau / N^2 is taken off every edge
def solve(graph: Tensor, tau: float) -> tuple[Tensor, Tensor]:
    """All eigenvalues, the largest first, and the N x 3 embeddings that minimise the loss."""
    values, vectors = torch.linalg.eigh(N * (graph - tau / N**2))  # N * graph has rows of sum 1
    values, vectors = values.flip(0), vectors.flip(1)
    vectors = vectors * vectors[0].sign()  # an eigenvector's sign is arbitrary, so fix it
    vectors = vectors * N**0.5  # now each has a mean square of 1
    return values, vectors[:, :3] * values[:3].clamp(min=0).sqrt()


# %% A network finds the same answer by minimising the loss. It computes no eigenvector.
def spectral_loss(f: Tensor, graph: Tensor, tau: float) -> Tensor:
    """Eq. 3.1 of Zhou et al. (2024). Row i of f is the embedding of point i."""
    inner = f @ f.T
    pull = (graph * inner).sum()  # the mean over positive pairs
    push = (inner + tau).square().mean()  # the mean over all pairs
    return -2 * pull + push


def train(graph: Tensor, tau: float) -> Tensor:
    """The N x 3 embeddings of a trained network."""
    hidden = [nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
    network = nn.Sequential(*hidden, nn.Linear(64, 3))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=600)
    for _ in range(600):
        optimizer.zero_grad()
        spectral_loss(network(points), graph, tau).backward()
        optimizer.step()
        schedule.step()
    return network(points).detach()


# %% Compare the two: on the clean graph, with wrong connections, and with tau as well
cases = {
    "Clean graph": (clean, 0.0),
    f"{EPSILON:.0%} of the pairs\ndrawn at random": (noisy, 0.0),
    f"The same,\nwith τ = {TAU:g}": (noisy, TAU),
}
results = []
for graph, tau in cases.values():
    values, exact = solve(graph, tau)
    learnt = train(graph, tau)
    # Rotating all embeddings leaves the loss as it is. So compare their inner products.
    error = (learnt @ learnt.T - exact @ exact.T).norm() / (exact @ exact.T).norm()
    means = nn.functional.normalize(learnt.view(3, 100, 3).mean(dim=1), dim=1)
    angles = (means * means.roll(-1, dims=0)).sum(dim=1).acos().rad2deg()  # 1-2, 2-3 and 3-1
    results.append((values, exact, learnt, error, angles))
    print(f"{'clean' if graph is clean else 'noisy'} graph, tau = {tau:g}")
    print("  largest eigenvalues:", ", ".join(f"{value:.2f}" for value in values[:4]))
    print(f"  the network is {error:.1%} away from the eigenvectors")
    print("  degrees between the clouds:", ", ".join(f"{angle:.0f}" for angle in angles))

# %% The picture: a row for each case. The rest of this file only draws.
colours = [["#0072B2", "#E69F00", "#009E73"][c] for c in cloud]
figure = plt.figure(figsize=(13.3, 7.5), layout="constrained")
figure.suptitle("The loss finds a graph's top eigenvectors, and τ cancels random edges", size=19)
rows = figure.subplots(3, 5, width_ratios=[1.1, 1.1, 3, 1, 1.1], gridspec_kw={"wspace": 0.06})
for row, (name, (graph, tau)), result in zip(rows, cases.items(), results, strict=True):
    edges, spectrum, vectors, match, plane = row
    values, exact, learnt, error, angles = result

    weights = (graph - tau / N**2).clamp(min=1e-12)  # draw the edges that are left after tau
    pairs = torch.multinomial(weights.flatten(), round(400 * weights.sum().item()) + 1)
    i, j = pairs // N, pairs % N
    edge_colours = ["#D62728" if wrong else "0.4" for wrong in cloud[i] != cloud[j]]
    lines = torch.stack([points[i], points[j]], dim=1).tolist()
    edges.add_collection(LineCollection(lines, colors=edge_colours, linewidths=0.5, alpha=0.6))
    edges.scatter(*points.T, c=colours, s=7, zorder=2)
    edges.set_ylabel(name, size=14, weight="bold")

    bars = spectrum.bar(range(1, 6), values[:5].tolist(), color=["0.25"] * 3 + ["0.8"] * 2)
    spectrum.bar_label(bars, fmt="%.2f", size=8, padding=2)
    spectrum.set(ylim=(0, 1.15), xlabel="the dark three are used")

    for k in range(3):
        x, y = points[:, 0] + 2.2 * k, points[:, 1]
        dots = vectors.scatter(x, y, c=exact[:, k], s=14, cmap="coolwarm", vmin=-1.5, vmax=1.5)
        constant = " (constant)" if exact[:, k].std() < 0.01 else ""
        vectors.text(2.2 * k, -1.05, f"λ = {values[k]:.2f}{constant}", ha="center", size=11)
    vectors.set_ylim(-1, 1.1)
    figure.colorbar(dots, ax=vectors, ticks=[-1, 0, 1], shrink=0.6, pad=0.01, panchor=False)

    u, _, vh = torch.linalg.svd(learnt.T @ exact)  # u @ vh is the rotation that fits best
    match.axline((0, 0), slope=1, color="0.8", zorder=0)
    match.scatter(exact, learnt @ u @ vh, s=4, color="0.25")
    match.set(xlim=(-1.7, 1.7), ylim=(-1.7, 1.7), xlabel="eigenvectors", ylabel="network")
    match.text(-1.7, 1.2, f"inner products\n{error:.1%} apart", size=10)

    axes, triangle = torch.linalg.qr(learnt.view(3, 100, 3).mean(dim=1)[:2].T)
    flat = learnt[:200] @ axes * triangle.diag().sign()  # in the plane of two clouds' means
    plane.scatter(*flat.T, c=colours[:200], s=10)
    for tip in flat.view(2, 100, 2).mean(dim=1):
        plane.plot([0, tip[0]], [0, tip[1]], color="0.25")
    plane.text(1.0, 1.5, f"{angles[0]:.0f}°", size=22)
    plane.set(xlim=(-0.7, 1.9), ylim=(-0.5, 2.1))

    for ax, shape in zip(row, [1, 1.1, 1 / 3, 1.1, 1], strict=True):
        ax.set(xticks=[], yticks=[], box_aspect=shape, frame_on=False, anchor="N")

titles = [
    "Positive pairs\n(red: wrong)",
    "The graph's top\neigenvalues λ",
    "Its top three eigenvectors, times √λ\n(colour: the value at each point)",
    "A network learns\nthe same values",
    "The embeddings\nof two clouds",
]
for ax, title in zip(rows[0], titles, strict=True):
    ax.set_title(title, size=13, pad=10)
figure.savefig("graph.png", dpi=150)
print("the picture is in graph.png")
