import torch
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
data = load_digits()
X, Y = torch.tensor(data.data / 16, dtype=torch.float32), torch.tensor(data.target)


def build():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10), nn.LogSoftmax(1))


model = build()
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
for fold in range(1):
    model = build()
    for _ in range(8):
        for batch in torch.randperm(1500).split(50):
            optimizer.zero_grad()
            nn.functional.nll_loss(model(X[batch]), Y[batch]).backward()
            optimizer.step()
    print(fold, model(X[1500:]).argmax(1).eq(Y[1500:]).float().mean().item())
