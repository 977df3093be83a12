import tempfile
from pathlib import Path

import torch
from torch import nn

torch.manual_seed(0)
DIMENSIONS, INTERVALS = 3, 4


def draw_increments(count, generator=None):
    return torch.randn(count, INTERVALS, DIMENSIONS, generator=generator) / INTERVALS**0.5


class BackwardSDE(nn.Module):
    def __init__(self):
        super().__init__()
        self.start = nn.Parameter(torch.tensor(1.0))
        self.gradient = nn.Sequential(nn.Linear(DIMENSIONS, 24), nn.ReLU(), nn.Linear(24, DIMENSIONS))

    def forward(self, increments):
        value = self.start + (self.gradient(increments.cumsum(1) - increments) * increments).sum((1, 2))
        return nn.functional.mse_loss(value, (increments.sum(1) ** 2).sum(1))


def solve(checkpoint, last_step):
    model = BackwardSDE()
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
    first_step = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first_step = saved["step"]
    validation = draw_increments(64)
    for step in range(first_step, last_step + 1):
        if step % 50 == 0:
            with torch.no_grad():
                print(f"step {step} validation loss {model.eval()(validation):.3f} start {model.start.item():.3f}")
        if step < last_step:
            optimizer.zero_grad()
            model.train()(draw_increments(256)).backward()
            optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": last_step}, checkpoint)


with tempfile.TemporaryDirectory() as folder:
    solve(Path(folder) / "solver.pt", 250)
    solve(Path(folder) / "solver.pt", 450)
