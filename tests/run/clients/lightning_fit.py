import sys

import lightning
import task


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = task.Net()

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def configure_optimizers(self):
        return task.adamw(self)


module = Module()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2 if "ranks" in sys.argv else 1,
    max_epochs=1,
    gradient_clip_val=0.5,
    default_root_dir=task.FOLDER,
    enable_progress_bar=False,
)
trainer.fit(module, task.loader())
task.save(module.state_dict(), trainer.global_rank)
