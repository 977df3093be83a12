import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
SIZE = 12


def make_crops(count):
    scores, geometry = torch.zeros(count, 1, SIZE, SIZE), torch.zeros(count, 4, SIZE, SIZE)
    rows, columns = torch.meshgrid(torch.arange(SIZE), torch.arange(SIZE), indexing="ij")
    for index in range(count):
        if torch.rand(()) < 0.65:
            top, left = torch.randint(7, (2,))
            sides = torch.stack([rows - top, top + 2 - rows, columns - left, left + 4 - columns]) + 0.5
            scores[index] = (sides > 0).all(0)
            geometry[index] = sides * scores[index]
    return TensorDataset(scores + 0.3 * torch.randn(count, 3, SIZE, SIZE), scores, geometry)


class TextDetector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.ReLU(), nn.Conv2d(12, 12, 3, padding=1), nn.ReLU())
        self.score = nn.Conv2d(12, 1, 1)
        self.geometry = nn.Conv2d(12, 4, 1)

    def forward(self, x):
        x = self.body(x)
        return self.score(x).sigmoid(), 6 * self.geometry(x).sigmoid()


def area(sides):
    return (sides[:, 0] + sides[:, 1]) * (sides[:, 2] + sides[:, 3])


def detection_loss(score, geometry, true_score, true_geometry):
    dice = 1 - 2 * (score * true_score).sum() / (score.sum() + true_score.sum() + 1e-5)
    overlap = area(torch.minimum(geometry, true_geometry))
    iou_map = -torch.log((overlap + 1) / (area(geometry) + area(true_geometry) - overlap + 1))
    return dice + (iou_map * true_score[:, 0]).sum() / true_score.sum()


loader = DataLoader(make_crops(240), batch_size=4, shuffle=True)
model = TextDetector()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for epoch in range(7):
    total = 0.0
    for crops, true_score, true_geometry in loader:
        loss = detection_loss(*model(crops), true_score, true_geometry)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    print(f"epoch {epoch} loss {total / len(loader):.4f}")
