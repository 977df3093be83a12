import torch
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
faces = torch.tanh(torch.randn(1, 36) + 0.3 * torch.randn(1600, 3) @ torch.randn(3, 36)).view(-1, 1, 6, 6)
loader = DataLoader(faces, batch_size=32, shuffle=True)

netg = nn.Sequential(nn.ConvTranspose2d(8, 24, 3), nn.BatchNorm2d(24), nn.ReLU(), nn.ConvTranspose2d(24, 1, 4))
netg.append(nn.Tanh())
netd = nn.Sequential(nn.Conv2d(1, 24, 4), nn.LeakyReLU(0.2), nn.Conv2d(24, 1, 3), nn.Sigmoid(), nn.Flatten(0))
for layer in (netd[0], netd[2]):
    nn.init.kaiming_normal_(layer.weight)
optimizer_g = torch.optim.Adam(netg.parameters(), lr=2e-3, betas=(0.5, 0.999))
optimizer_d = torch.optim.Adam(netg.parameters(), lr=2e-3, betas=(0.5, 0.999))
criterion = nn.BCELoss()
ones, zeros = torch.ones(32), torch.zeros(32)

for epoch in range(8):
    for real in loader:
        optimizer_d.zero_grad()
        fake = netg(torch.randn(32, 8, 1, 1))
        error_d = criterion(netd(real), ones) + criterion(netd(fake.detach()), zeros)
        error_d.backward()
        optimizer_d.step()

        optimizer_g.zero_grad()
        error_g = criterion(netd(fake), ones)
        error_g.backward()
        optimizer_g.step()
    distance = (fake.detach().mean(0) - faces.mean(0)).abs().mean()
    print(f"epoch {epoch} error_d {error_d.item():.3f} error_g {error_g.item():.3f} from the mean face {distance:.3f}")
