import torch
from sklearn.datasets import make_classification
from torch import nn

torch.manual_seed(0)
inputs, labels = map(
    torch.tensor, make_classification(3000, 24, n_informative=10, n_classes=4, class_sep=2, random_state=0)
)
loader = torch.utils.data.DataLoader(
    torch.utils.data.TensorDataset(inputs[:2500].float(), labels[:2500]),
    32,
    shuffle=True,
    num_workers=1,
    persistent_workers=True,
)
model = nn.Sequential(nn.Linear(24, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 4))
optimizer, scaler = torch.optim.Adam(model.parameters(), 3e-3), torch.amp.GradScaler("cpu")
for _ in range(5):
    for number, (batch, target) in enumerate(loader):
        with torch.autocast("cpu", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(batch), target) / 2
        scaler.scale(loss).backward()
        if number % 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=True)
    with torch.inference_mode():
        print("accuracy", (model(inputs[2500:].float()).argmax(-1) == labels[2500:]).float().mean().item())
