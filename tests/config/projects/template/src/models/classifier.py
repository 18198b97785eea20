import torch
from lightning import LightningModule
from torchmetrics.classification import MulticlassAccuracy


def mlp(width):
    return torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.ReLU(), torch.nn.Linear(width, 2))


class Classifier(LightningModule):
    def __init__(self, net, optimizer, loss, scheduler=None):
        super().__init__()
        self.net = net
        self.make_optimizer = optimizer
        self.make_scheduler = scheduler
        self.criterion = torch.nn.CrossEntropyLoss(label_smoothing=loss.smoothing)  # a DictConfig, under Hydra
        self.accuracy = MulticlassAccuracy(2)

    def training_step(self, batch, batch_idx):
        loss = self.criterion(self.net(batch[0]), batch[1])
        self.log("train/loss", loss, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.accuracy(logits, batch[1])
        self.log_dict({"val/loss": self.criterion(logits, batch[1]), "val/acc": self.accuracy})

    def test_step(self, batch, batch_idx):
        self.log("test/loss", self.criterion(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = self.make_optimizer(params=self.trainer.model.parameters())
        if self.make_scheduler is None:
            return optimizer
        scheduler = {"scheduler": self.make_scheduler(optimizer=optimizer), "monitor": "val/loss"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}
