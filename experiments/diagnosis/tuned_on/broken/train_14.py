import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


def make_loader(count):
    images = 0.4 * torch.randn(count, 1, 12, 12)
    corners = torch.randint(7, (count, 2))
    boxes = torch.cat([corners, corners + torch.randint(3, 6, (count, 2))], 1)
    for image, (top, left, bottom, right) in zip(images, boxes, strict=True):
        image[0, top:bottom, left:right] += 1
    return DataLoader(TensorDataset(images, boxes / 3 - 1.5), batch_size=16, shuffle=True)


class Model:
    def __init__(self):
        self.net = nn.Sequential(
            nn.Conv2d(1, 8, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(200, 64), nn.ReLU(), nn.Linear(64, 4)
        )

    def fit(self, dataset, val_dataset=None, epochs=15):
        optimizer = torch.optim.SGD(self.net.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
        losses = []
        for _ in range(epochs):
            self.net.train()
            for images, boxes in dataset:
                loss = F.smooth_l1_loss(self.net(images), boxes)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            if val_dataset is not None:
                self.net.eval()
                with torch.no_grad():
                    batches = [F.smooth_l1_loss(self.net(images), boxes) for images, boxes in dataset]
                losses.append(torch.stack(batches).mean().item())
        return losses


for epoch, loss in enumerate(Model().fit(make_loader(480), make_loader(160))):
    print(f"epoch {epoch} val loss {loss:.4f}")
