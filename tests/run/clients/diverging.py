import task
import torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step)
for _ in range(400):
    x, noise = torch.randn(32, 5).split(4, 1)
    optimizer.zero_grad()
    (model(x) - x.sum(1, keepdim=True) - 0.1 * noise).square().mean().backward()
    optimizer.step()
    scheduler.step()
task.save(model.state_dict())
