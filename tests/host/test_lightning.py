"""Lightning under a cap. It moves the model to the device for each run, and to the CPU after it."""

import pytest
import torch
from compare import assert_planned
from host.capped import DEVICE, assert_like_resident, batch, network, on_host, read_files_elsewhere

import memopt

lightning = pytest.importorskip("lightning")


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.numbers, self.away = model, [], []

    def training_step(self, ids):
        self.numbers.append((loss := self.model(ids)).item())
        self.away.append(len(on_host(self.model)))
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-3, eps=1e-5)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def test_fitting_and_resuming(tmp_path, monkeypatch):
    read_files_elsewhere(monkeypatch)

    def fit(module, epochs, checkpoint=None):
        trainer = lightning.Trainer(
            accelerator=DEVICE.type,
            devices=1,
            max_epochs=epochs,
            accumulate_grad_batches=2,
            gradient_clip_val=0.5,
            default_root_dir=tmp_path / str(memopt.status(module.model).optimized),
            logger=False,
            enable_progress_bar=False,
        )
        loader = torch.utils.data.DataLoader([batch(seed).cpu() for seed in range(2)], None)
        trainer.fit(module, loader, ckpt_path=checkpoint)
        return trainer.checkpoint_callback.best_model_path

    def scenario(model):
        checkpoint = fit(module := Module(model), 1)
        model.layers[0].weight.data.zero_()
        fit(module, 3, checkpoint)
        away.append(min(module.away))
        return module.numbers

    away = []
    ours = assert_like_resident(scenario, network(depth=8))
    assert_planned(ours)
    assert away[1] > 4 and memopt.status(ours).planned_calls == 6
