import torch
import torch.nn.functional as F
from torch import nn

NGF = 48

torch.manual_seed(0)
palette = torch.rand(4, 3) - 0.5


def make_pairs(count):
    regions = F.interpolate(torch.randn(count, 4, 5, 5), size=10, mode="bilinear").argmax(1)
    photos = palette[regions].permute(0, 3, 1, 2) + 0.2 * torch.randn(count, 3, 10, 10)
    return F.one_hot(regions, 4).permute(0, 3, 1, 2).float(), photos


train_maps, train_photos = make_pairs(8)
test_maps, test_photos = make_pairs(32)
generator = nn.Sequential(
    nn.Conv2d(4, NGF, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(NGF, NGF, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(NGF, 3, 3, padding=1),
    nn.Tanh(),
)
discriminator = nn.Sequential(nn.Conv2d(7, 8, 4, stride=2), nn.LeakyReLU(0.2), nn.Conv2d(8, 1, 3))
optimizer_g = torch.optim.Adam(generator.parameters(), lr=2e-3, betas=(0.5, 0.999))
optimizer_d = torch.optim.Adam(discriminator.parameters(), lr=2e-4, betas=(0.5, 0.999))


def gan_loss(maps, photos, target):
    return ((discriminator(torch.cat([maps, photos], 1)) - target) ** 2).mean()


for epoch in range(1, 301):
    for batch in torch.randperm(8).chunk(2):
        maps, photos = train_maps[batch], train_photos[batch]
        fakes = generator(maps)
        distance = F.l1_loss(fakes, photos)
        optimizer_g.zero_grad()
        (gan_loss(maps, fakes, 1) + 10 * distance).backward()
        optimizer_g.step()
        optimizer_d.zero_grad()
        (0.5 * (gan_loss(maps, photos, 1) + gan_loss(maps, fakes.detach(), 0))).backward()
        optimizer_d.step()
    if epoch == 1 or epoch % 50 == 0:
        print(f"epoch {epoch} train L1 {distance.item():.4f}")

generator.eval()
with torch.no_grad():
    print(f"test L1 {F.l1_loss(generator(test_maps), test_photos):.4f}")
