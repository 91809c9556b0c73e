"""with_lightning.py FOLDER: three steps of Lightning's Trainer, with validation and a checkpoint."""

import sys
from pathlib import Path

import lightning
import torch
from network import classifier, examples
from torch.nn import functional as F
from torch.utils.data import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = classifier()

    def training_step(self, batch):
        loss = F.cross_entropy(self.network(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", F.cross_entropy(self.network(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


folder, model = Path(sys.argv[1]), Classifier()
torch.save(model.state_dict(), folder / "before.pt")
trainer = lightning.Trainer(max_epochs=1, logger=False, enable_progress_bar=False, default_root_dir=folder)
trainer.fit(model, DataLoader(examples(24), 8, shuffle=True), DataLoader(examples(8, seed=1), 8))
assert trainer.global_step == 3
torch.save(torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"], folder / "after.pt")
