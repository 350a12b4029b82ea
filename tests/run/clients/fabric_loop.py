import lightning
import task

fabric = lightning.Fabric(accelerator="cpu", precision="bf16-mixed")
net = task.Net()
model, optimizer = fabric.setup(net, task.adamw(net))
for batch in fabric.setup_dataloaders(task.loader()):
    optimizer.zero_grad()
    fabric.backward(model(**batch)["loss"])
    fabric.clip_gradients(model, optimizer, max_norm=0.5, error_if_nonfinite=False)
    optimizer.step()
task.save(net.state_dict())
