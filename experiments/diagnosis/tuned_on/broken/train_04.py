import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


def make_scenes(count):
    masks = F.interpolate(torch.randn(count, 3, 3, 3), size=12, mode="bilinear").argmax(1)
    images = F.one_hot(masks, 3).permute(0, 3, 1, 2) + 0.5 * torch.randn(count, 3, 12, 12)
    return TensorDataset(images, masks)


class Trainer:
    def __init__(self, model):
        self.model = model
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
        self.train_loader = DataLoader(make_scenes(240), batch_size=4, shuffle=True)
        self.val_loader = DataLoader(make_scenes(40), batch_size=8)
        self.iteration = 0

    def validate(self):
        self.model.eval()
        with torch.no_grad():
            losses = [F.cross_entropy(self.model(images), masks) for images, masks in self.val_loader]
        print(f"iteration {self.iteration} val loss {torch.stack(losses).mean():.4f}")

    def train_epoch(self):
        self.model.train()
        losses = []
        for images, masks in self.train_loader:
            if self.iteration % 70 == 0:
                self.validate()
            self.optimizer.zero_grad()
            loss = F.cross_entropy(self.model(images), masks)
            loss.backward()
            self.optimizer.step()
            self.iteration += 1
            losses.append(loss.item())
        print(f"train loss, first batches {sum(losses[:8]) / 8:.4f}, last batches {sum(losses[-8:]) / 8:.4f}")


fcn = nn.Sequential(
    nn.Conv2d(3, 16, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(16, 16, 3, padding=1),
    nn.ReLU(),
    nn.Dropout2d(),
    nn.Conv2d(16, 16, 1),
    nn.ReLU(),
    nn.Dropout2d(),
    nn.Conv2d(16, 3, 1),
)
trainer = Trainer(fcn)
for _ in range(6):
    trainer.train_epoch()
