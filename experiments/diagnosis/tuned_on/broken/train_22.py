import torch
import torch.nn.functional as F
from torch import nn

BASE_LR = 0.02
IMAGES_PER_BATCH = 2
MAX_ITER = 1000

torch.manual_seed(0)


def sample(count):
    images = 0.3 * torch.randn(count, 3, 12, 12)
    classes = torch.randint(3, (count,))
    corners = torch.randint(7, (count, 2))
    boxes = torch.cat([corners, corners + torch.randint(3, 6, (count, 2))], 1)
    for image, kind, (top, left, bottom, right) in zip(images, classes, boxes, strict=True):
        image[kind, top:bottom, left:right] += 3
    return images, classes, boxes.float() - 5


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Conv2d(3, 16, 3, stride=2, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()
        )
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(288, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU())
        self.cls_score = nn.Linear(128, 3)
        self.bbox_pred = nn.Linear(128, 4)

    def forward(self, images, classes, boxes):
        features = self.head(self.backbone(images))
        return {
            "classifier": F.cross_entropy(self.cls_score(features), classes),
            "box": F.mse_loss(self.bbox_pred(features), boxes),
        }


model = Detector()
optimizer = torch.optim.SGD(model.parameters(), lr=BASE_LR, momentum=0.9, weight_decay=1e-4)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=1 / 3, total_iters=50)
history = []
for iteration in range(1, MAX_ITER + 1):
    loss = sum(model(*sample(IMAGES_PER_BATCH)).values())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    history.append(loss.item())
    if iteration % 100 == 0:
        print(f"iter {iteration} loss {sum(history[-100:]) / 100:.4f}")
