import torch
from torch import nn

torch.manual_seed(0)
BANDS, GAMMA = 8, 0.5


def make_frames(count):
    speech = (1.5 * torch.randn(count, BANDS)).exp() * (torch.rand(count, BANDS) < 0.6)
    noise = (torch.randn(count, 1) - 1).exp()
    gains = speech / (speech + noise)
    strengths = (2 * (1 - gains)).clamp(max=1)
    return torch.cat([speech + noise, noise], 1).sqrt(), gains, strengths


class Enhancer(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(BANDS + 1, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
        self.gains = nn.Linear(64, BANDS)
        self.strengths = nn.Linear(64, BANDS)

    def forward(self, x):
        x = self.body(x)
        return self.gains(x).sigmoid(), self.strengths(x).sigmoid()


def loudness(x):
    return x.pow(GAMMA)


model = Enhancer()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for step in range(1, 901):
    features, true_gains, true_strengths = make_frames(64)
    gains, strengths = model(features)
    gap = loudness(true_gains) - loudness(gains)
    loss = (gap**2 + 10 * gap**4).mean() + ((loudness(1 - true_strengths) - loudness(1 - strengths)) ** 2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step == 1 or step % 100 == 0:
        print(f"step {step} loss {loss.item():.4f}")
