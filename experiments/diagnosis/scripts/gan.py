import torch
from torch import nn

torch.manual_seed(0)
forger, critic = (nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(), nn.Linear(32, size)) for size in (2, 1))
forging, judging = (torch.optim.Adam(net.parameters(), 2e-3, betas=(0.5, 0.999)) for net in (forger, critic))
bce, real = nn.BCEWithLogitsLoss(), torch.ones(64, 1)
for _ in range(600):
    fake = forger(torch.randn(64, 2))
    judging.zero_grad()
    (bce(critic(0.5 * torch.randn(64, 2) + 2), real) + bce(critic(fake.detach()), 1 - real)).backward()
    judging.step()
    forging.zero_grad()
    bce(critic(fake), real).backward()
    forging.step()
print("mean of the forgeries, which should be 2:", forger(torch.randn(999, 2)).mean().item())
