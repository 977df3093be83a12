import torch

torch.manual_seed(3)
x = torch.randn(800, 6)
y = x[:, 0] * 2 - x[:, 1] + torch.sin(x[:, 2]) + 0.1 * torch.randn(800)
net = torch.nn.Sequential(torch.nn.Linear(6, 48), torch.nn.Tanh(), torch.nn.Linear(48, 1))
for _ in range(500):
    pick = torch.randint(800, (50,))
    loss = ((net(x[pick]).squeeze(1) - y[pick]) ** 2).mean()
    net.zero_grad()
    loss.backward()
    with torch.no_grad():
        for weight in net.parameters():
            weight -= 0.03 * weight.grad
print("loss", loss.item())
