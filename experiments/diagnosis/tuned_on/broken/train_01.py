import copy

import torch
from sklearn.datasets import load_digits
from torch import nn

PERSONAL_LR = 0.2
LOCAL_LR = 0.05
LAMBDA = 15

torch.manual_seed(0)
features, labels = load_digits(return_X_y=True)
features, labels = torch.tensor(features, dtype=torch.float32) / 8 - 1, torch.tensor(labels)


class ProximalSGD(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, anchors):
        for group in self.param_groups:
            for p, anchor in zip(group["params"], anchors, strict=True):
                p -= group["lr"] * (p.grad + LAMBDA * (p - anchor))


class Client:
    def __init__(self, model, rows):
        self.model = copy.deepcopy(model)
        self.optimizer = ProximalSGD(self.model.parameters(), PERSONAL_LR)
        self.rows = rows

    def train(self, server):
        self.model.load_state_dict(server.state_dict())
        local = [p.detach().clone() for p in server.parameters()]
        for _ in range(10):
            batch = self.rows[torch.randint(len(self.rows), (32,))]
            for _ in range(3):
                self.optimizer.zero_grad()
                loss = nn.functional.nll_loss(self.model(features[batch]), labels[batch])
                loss.backward()
                self.optimizer.step(local)
            for w, p in zip(local, self.model.parameters(), strict=True):
                w -= LAMBDA * LOCAL_LR * (w - p.detach())
        return local, loss.item()


server = nn.Sequential(nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 10), nn.LogSoftmax(dim=1))
clients = [Client(server, rows) for rows in torch.arange(1500).chunk(3)]
for round_number in range(25):
    weights, losses = zip(*(client.train(server) for client in clients), strict=True)
    with torch.no_grad():
        for p, *versions in zip(server.parameters(), *weights, strict=True):
            p.copy_(torch.stack(versions).mean(0))
        accuracy = (server(features[1500:]).argmax(1) == labels[1500:]).float().mean()
    print(f"round {round_number} train loss {sum(losses) / len(losses):.4f} test accuracy {accuracy:.3f}")
