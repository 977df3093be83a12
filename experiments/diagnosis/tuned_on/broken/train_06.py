import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
SIZE = 16
axis = torch.linspace(-1, 1, SIZE)
grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1)


def warp(image, flow):
    where = grid + flow.permute(0, 2, 3, 1) * 2 / (SIZE - 1)
    return F.grid_sample(image, where, padding_mode="border", align_corners=True)


def image_pairs(count):
    second = F.interpolate(torch.randn(count, 1, 6, 6), size=SIZE, mode="bicubic")
    flow = (2 * torch.rand(count, 2, 1, 1) - 1).expand(-1, -1, SIZE, SIZE)
    return warp(second, flow), second, flow


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, 16, 3, padding=1), nn.LeakyReLU(0.1), nn.Conv2d(16, outputs, 3, padding=1))


class FlowNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.matching = block(9, 2)
        self.subpixel = block(11, 2)
        self.regularization = block(2, 2)
        self.output = nn.Conv2d(2, 2, 1)

    def forward(self, first, second):
        neighbours = F.unfold(F.pad(second, (1, 1, 1, 1), mode="replicate"), 3).unflatten(2, (SIZE, SIZE))
        cost = F.avg_pool2d((neighbours - first).abs(), 4)
        with torch.no_grad():
            flow = self.matching(cost)
            flow = flow + self.subpixel(torch.cat([cost, flow], 1))
            flow = flow + self.regularization(flow)
        return F.interpolate(self.output(flow), size=SIZE, mode="bilinear")


model = FlowNet()
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
test_first, test_second, test_flow = image_pairs(64)
for epoch in range(8):
    model.train()
    for _ in range(40):
        first, second, _ = image_pairs(16)
        flow = model(first, second)
        smoothness = flow.diff(dim=2).abs().mean() + flow.diff(dim=3).abs().mean()
        loss = ((warp(second, flow) - first) ** 2 + 1e-6).sqrt().mean() + 0.1 * smoothness
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        error = (model(test_first, test_second) - test_flow).norm(dim=1).mean()
    print(f"epoch {epoch} loss {loss.item():.4f} endpoint error {error:.3f}")
