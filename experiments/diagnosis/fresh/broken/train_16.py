import torch
from torch import nn

torch.manual_seed(11)
waves = torch.sin((torch.arange(41) + 40 * torch.rand(24, 1)) / 3).unsqueeze(2)
inputs, targets = waves[4:, :-1], waves[4:, 1:]
test_inputs, test_targets = waves[:4, :-1], waves[:4, 1:]


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 16, num_layers=2, batch_first=True)
        self.out = nn.Linear(16, 1)

    def forward(self, series):
        return self.out(self.lstm(series)[0])


model = Forecaster()
criterion = nn.MSELoss()
optimizer = torch.optim.LBFGS(model.parameters())


def closure():
    optimizer.zero_grad()
    loss = criterion(model(inputs), targets)
    loss.backward()
    return loss


for step in range(12):
    loss = optimizer.step(closure)
    with torch.no_grad():
        print(f"step {step} loss {loss.item():.5f} test loss {criterion(model(test_inputs), test_targets):.5f}")
