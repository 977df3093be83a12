import torch
from torch import nn

torch.manual_seed(0)
effects = torch.randn(8)


def make_patients(count):
    covariates = torch.randn(count, 8)
    times = torch.empty(count, 1).exponential_() / (covariates @ effects).exp().unsqueeze(1)
    return covariates, times, (torch.rand(count, 1) < 0.8).float()


def partial_likelihood_loss(risks, times, events):
    at_risk = (times >= times.T).float()
    hazards = (risks.exp() * at_risk).sum(0) / at_risk.sum(0)
    return -((risks - hazards.log().unsqueeze(1)) * events).sum() / events.sum()


def concordance(risks, times, events):
    comparable = (times < times.T) & events.bool()
    return (risks > risks.T)[comparable].float().mean()


train, test = make_patients(500), make_patients(300)
model = nn.Sequential(nn.Linear(8, 16), nn.SELU(), nn.Dropout(0.1), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, weight_decay=1e-3)
for epoch in range(200):
    model.train()
    loss = partial_likelihood_loss(model(train[0]), *train[1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if epoch % 20 == 19:
        model.eval()
        with torch.no_grad():
            risks = model(test[0])
            test_loss, index = partial_likelihood_loss(risks, *test[1:]), concordance(risks, *test[1:])
        print(f"epoch {epoch} loss {loss.item():.3f} test loss {test_loss:.3f} concordance {index:.3f}")
