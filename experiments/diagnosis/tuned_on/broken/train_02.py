import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAccuracy

torch.manual_seed(0)


def make_slides(count):
    labels = torch.randint(2, (count,))
    tiles = torch.randn(count, 10, 16)
    tiles[:, :3, :4] += 1.5 * labels.view(-1, 1, 1)
    return TensorDataset(tiles, labels)


class SlideClassifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 24), nn.ReLU())
        self.attention = nn.Sequential(nn.Linear(24, 8), nn.Tanh(), nn.Linear(8, 1))
        self.head = nn.Linear(24, 1)
        self.val_accuracy = BinaryAccuracy()
        self.history = []

    def forward(self, tiles):
        features = self.encoder(tiles)
        return self.head((self.attention(features).softmax(1) * features).sum(1)).squeeze(1)

    def training_step(self, batch, batch_idx):
        tiles, labels = batch
        return nn.functional.binary_cross_entropy_with_logits(self(tiles), labels.float())

    def validation_step(self, batch, batch_idx):
        tiles, labels = batch
        self.val_accuracy.update(self(tiles).sigmoid(), labels)

    def on_validation_epoch_end(self):
        self.val_accuracy.reset()
        self.history.append(self.val_accuracy.compute().item())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


model = SlideClassifier()
trainer = L.Trainer(
    max_epochs=8,
    accelerator="cpu",
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    num_sanity_val_steps=0,
)
trainer.fit(model, DataLoader(make_slides(640), batch_size=32, shuffle=True), DataLoader(make_slides(160), 32))
for epoch, accuracy in enumerate(model.history):
    print(f"epoch {epoch} val accuracy {accuracy:.3f}")
