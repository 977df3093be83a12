import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
STEPS = 50
glyphs = torch.randn(4, 16).sign()
classes = torch.randint(4, (2048,))
loader = DataLoader(TensorDataset(glyphs[classes] + 0.05 * torch.randn(2048, 16), classes), 64, shuffle=True)
betas = torch.linspace(0.002, 0.25, STEPS)
signal = (1 - betas).cumprod(0)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Embedding(STEPS, 16)
        self.condition = nn.Embedding(4, 16)
        self.layers = nn.Sequential(nn.Linear(48, 96), nn.SiLU(), nn.Linear(96, 96), nn.SiLU(), nn.Linear(96, 16))

    def forward(self, noisy, t, labels):
        return self.layers(torch.cat([noisy, self.time(t), self.condition(labels)], 1))


@torch.no_grad()
def sample(model, labels):
    x = torch.randn(len(labels), 16)
    for t in reversed(range(STEPS)):
        noise_weight = betas[t] * (1 - signal[t])
        x = (x - noise_weight * model(x, torch.full_like(labels, t), labels)) / (1 - betas[t]).sqrt()
        if t > 0:
            x = x + betas[t].sqrt() * torch.randn_like(x)
    return x


model = Denoiser()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for epoch in range(20):
    total = 0.0
    for images, labels in loader:
        t = torch.randint(STEPS, (len(images),))
        noise = torch.randn_like(images)
        noisy = signal[t, None].sqrt() * images + (1 - signal[t, None]).sqrt() * noise
        loss = nn.functional.mse_loss(model(noisy, t, labels), noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    print(f"epoch {epoch} loss {total / len(loader):.4f}")

model.eval()
wanted = torch.arange(4).repeat(32)
print(f"samples differ from their glyphs by {(sample(model, wanted) - glyphs[wanted]).abs().mean():.3f} a pixel")
