import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def make_parts(count, share_with_spots):
    masks = torch.zeros(count, 12, 12, dtype=torch.long)
    for mask in masks[: int(count * share_with_spots)]:
        top, left = torch.randint(8, (2,))
        mask[top : top + 4, left : left + 4] = 1
    return 0.6 * torch.randn(count, 3, 12, 12) + 0.5 * masks.unsqueeze(1), masks


images, masks = make_parts(2000, 0.03)
val_images, val_masks = make_parts(60, 0.5)

model = nn.Sequential(
    nn.Conv2d(3, 12, 3, padding=1),
    nn.BatchNorm2d(12),
    nn.ReLU(),
    nn.Conv2d(12, 12, 3, padding=1),
    nn.BatchNorm2d(12),
    nn.ReLU(),
    nn.Conv2d(12, 2, 1),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)
for iteration in range(1, 401):
    model.train()
    batch = torch.randint(len(images), (8,))
    loss = F.cross_entropy(model(images[batch]), masks[batch])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if iteration % 50 == 0:
        model.eval()
        with torch.no_grad():
            predicted = model(val_images).argmax(1)
        iou = (predicted & val_masks).sum() / (predicted | val_masks).sum()
        print(f"iter {iteration} loss {loss.item():.4f} spot IoU {iou:.3f}")
