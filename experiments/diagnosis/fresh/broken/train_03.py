import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
points = torch.randn(6401, 2) @ torch.randn(2, 6) * 0.4 + torch.randn(6)
loader = DataLoader(points, batch_size=32, shuffle=True)
generator = nn.Sequential(nn.Linear(4, 32), nn.LeakyReLU(0.2), nn.Linear(32, 6))
features = nn.Sequential(nn.Linear(6, 48), nn.LeakyReLU(0.2), nn.Linear(48, 48), nn.LeakyReLU(0.2))
critic = nn.Sequential(features, nn.Linear(48, 1))
g_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.99))
d_optimizer = torch.optim.Adam(critic.parameters(), lr=1e-3, betas=(0.5, 0.99))


def spectrum(batch):
    unit = F.normalize(features(batch), dim=1)
    return torch.linalg.eigvalsh(unit @ unit.T)


def rescale(values):
    spread = values.max() - values.min()
    return (values - values.min()) / spread


def diversity_loss(fake, real):
    wanted = spectrum(real).detach()
    return (rescale(wanted) * (spectrum(fake) - wanted) ** 2).mean()


for epoch in range(2):
    for step, real in enumerate(loader):
        fake = generator(torch.randn(len(real), 4))
        d_loss = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
        d_optimizer.zero_grad()
        d_loss.backward()
        d_optimizer.step()
        g_loss = F.softplus(-critic(fake)).mean()
        if fake.isfinite().all():
            g_loss = g_loss + 0.1 * diversity_loss(fake, real)
        g_optimizer.zero_grad()
        g_loss.backward()
        g_optimizer.step()
        if step % 50 == 0:
            print(f"epoch {epoch} step {step} critic {d_loss.item():.3f} generator {g_loss.item():.3f}")

with torch.no_grad():
    print(f"error of the samples' mean {(generator(torch.randn(1000, 4)).mean(0) - points.mean(0)).abs().mean():.3f}")
