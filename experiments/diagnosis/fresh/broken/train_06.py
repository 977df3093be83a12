import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

L.seed_everything(0)


def make_points(count):
    """A striped limb lies along x. Each half of it is shifted by its own bone."""
    canonical = 2 * torch.rand(count, 2) - 1
    bones = 2 * torch.rand(count, 2) - 1
    posed = canonical.clone()
    posed[:, 1] += torch.where(canonical[:, 0] < 0, bones[:, 0], bones[:, 1])
    return TensorDataset(posed, bones, (canonical[:, 1].abs() < 0.45).float())


class Avatar(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.skinning = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))
        self.occupancy = nn.Sequential(nn.Linear(1, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, posed, bones):
        shift = (self.skinning(posed).softmax(1) * bones).sum(1, keepdim=True)
        return self.occupancy(posed[:, 1:] - shift).squeeze(1)

    def training_step(self, batch):
        posed, bones, inside = batch
        return nn.functional.binary_cross_entropy_with_logits(self(posed, bones), inside)

    def validation_step(self, batch):
        posed, bones, inside = batch
        self.log("val_loss", nn.functional.binary_cross_entropy_with_logits(self(posed, bones), inside))

    def on_train_epoch_end(self):
        print(f"epoch {self.current_epoch} val loss {self.trainer.callback_metrics['val_loss']:.4f}")

    def configure_optimizers(self):
        trained = [parameter for name, parameter in self.named_parameters() if "skinning" not in name]
        return torch.optim.Adam(trained, lr=1e-2)


trainer = L.Trainer(max_epochs=8, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(Avatar(), DataLoader(make_points(2560), 64, shuffle=True), DataLoader(make_points(512), 128))
