import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
LEARNING_RATE = 2e-4
LATENT = 6
patches = torch.tanh(0.5 * torch.randn(1600, 4) @ torch.randn(4, 64))
loader = DataLoader(patches, batch_size=64, shuffle=True)
encoder = nn.Sequential(nn.Linear(64, 32), nn.LeakyReLU(0.2), nn.Linear(32, LATENT))
generator = nn.Sequential(nn.Linear(LATENT, 32), nn.ReLU(), nn.Linear(32, 64), nn.Tanh())
e_optimizer = torch.optim.Adam(encoder.parameters(), lr=LEARNING_RATE, betas=(0.5, 0.999))
g_optimizer = torch.optim.Adam(generator.parameters(), lr=LEARNING_RATE, betas=(0.5, 0.999))


def encode(images):
    return F.normalize(encoder(images), dim=1)


def divergence(codes):
    """Return the KL divergence of the codes' Gaussian from the prior's."""
    variance = LATENT * codes.var(0)
    return (LATENT * codes.mean(0) ** 2 + variance - variance.log() - 1).mean() / 2


for epoch in range(10):
    for real in loader:
        prior = F.normalize(torch.randn(len(real), LATENT), dim=1)
        codes = encode(real)
        rebuilt = generator(codes)
        error = F.l1_loss(rebuilt, real)
        e_loss = divergence(codes) - 0.1 * divergence(encode(generator(prior).detach())) + 10 * error
        e_optimizer.zero_grad()
        e_loss.backward()
        e_optimizer.step()

        fake_codes = encode(generator(prior))
        g_loss = divergence(fake_codes) + (1 - F.cosine_similarity(fake_codes, prior)).mean()
        g_loss = g_loss + 10 * F.l1_loss(generator(codes.detach()), real)
        g_optimizer.zero_grad()
        g_loss.backward()
        g_optimizer.step()
    print(f"epoch {epoch} reconstruction error {error.item():.3f} contrast {rebuilt.std(0).mean() / real.std():.2f}")
