"""A PyTorch training loop whose batches are on the GPU before they are needed.

`gl.prefetch` takes the place of `pin_memory=True` and of every `.to(device)` on a batch.
"""

import argparse

import torch
from torch.utils.data import DataLoader, TensorDataset

import gapless as gl

CLASSES, FEATURES = 10, 64


def clusters(count):
    labels = torch.randint(CLASSES, (count,))
    centres = torch.randn(CLASSES, FEATURES)
    return TensorDataset(centres[labels] + 2 * torch.randn(count, FEATURES), labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    torch.manual_seed(0)
    # The loader is read on another thread, so it gets random numbers of its own.
    shuffler = torch.Generator().manual_seed(1)
    loader = DataLoader(clusters(8192), batch_size=256, shuffle=True, generator=shuffler)
    batches = gl.prefetch(loader, device=options.device)
    model = torch.nn.Sequential(
        torch.nn.Linear(FEATURES, 128), torch.nn.ReLU(), torch.nn.Linear(128, CLASSES)
    ).to(options.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    for epoch in range(options.epochs):
        total = 0
        for points, labels in batches:
            loss = torch.nn.functional.cross_entropy(model(points), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()  # `.item()` here would make the host wait at every step
        print(f"epoch {epoch}: loss {float(total) / len(batches):.4f}")


if __name__ == "__main__":
    main()
