import task
import torch
from torch.nn.utils import clip_grad_norm_

if __name__ == "__main__":
    model = task.Net()
    optimizer = task.adamw(model)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=task.STEPS)
    for batch in task.loader(num_workers=1, multiprocessing_context="spawn"):
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
    task.save(model.state_dict())
