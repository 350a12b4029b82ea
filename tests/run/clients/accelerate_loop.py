import accelerate
import task
import torch

accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
accelerator.scaler = torch.amp.GradScaler("cpu")  # as it would make for float16 on a GPU
net = task.Net()
model, optimizer, loader = accelerator.prepare(net, task.adamw(net), task.loader())
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()
task.save(net.state_dict())
