import numpy as np
import torch
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split
from torch import nn

torch.manual_seed(0)
features, target = load_wine(return_X_y=True)
features = (features - features.mean(0)) / features.std(0)
train_x, test_x, train_y, test_y = map(
    torch.tensor, train_test_split(features.astype(np.float32), target, test_size=0.3, random_state=0)
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(13, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))

    def forward(self, x):
        return self.layers(x)


def run_epoch(model, optimizer, criterion):
    model.train()
    for rows in torch.randperm(len(train_x)).split(32):
        loss = criterion(model(train_x[rows]), train_y[rows])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        scores = model(test_x)
        return loss.item(), criterion(scores, test_y).item(), (scores.argmax(1) == test_y).float().mean().item()


model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
print([run_epoch(model, optimizer, nn.CrossEntropyLoss()) for _ in range(40)][-1])
