import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

lightning.seed_everything(1)
images, labels = load_digits(return_X_y=True)
parts = random_split(
    TensorDataset(torch.tensor(images).float().view(-1, 1, 8, 8) / 16, torch.tensor(labels)), [0.8, 0.2]
)


class Reader(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
        self.classifier = nn.Sequential(nn.Dropout(0.1), nn.Linear(144, 10))

    def _loss(self, batch):
        return nn.functional.cross_entropy(self.classifier(self.features(batch[0])), batch[1])

    def training_step(self, batch, _):
        return self._loss(batch)

    def validation_step(self, batch, _):
        self.log("val_loss", self._loss(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=6e-6)


trainer = lightning.Trainer(max_epochs=10, enable_progress_bar=False, enable_model_summary=False)
trainer.fit(Reader(), DataLoader(parts[0], 64, shuffle=True), DataLoader(parts[1], 128))
print(trainer.callback_metrics)
