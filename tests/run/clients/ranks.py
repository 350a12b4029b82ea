import os
import sys

import task
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard


def train(rank):
    dist.init_process_group("gloo", f"file://{task.FOLDER}/store", rank=rank, world_size=2)
    net, is_sharded = task.Net(), "fsdp2" in sys.argv
    model = fully_shard(net) if is_sharded else torch.nn.parallel.DistributedDataParallel(net)
    optimizer = task.adamw(model)
    for batch in task.loader(sampler=range(rank, 8 * task.STEPS, 2)):
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        print(norm.full_tensor() if is_sharded else norm)
        optimizer.step()
    task.save(
        {name: getattr(each, "full_tensor", each.clone)() for name, each in net.state_dict().items()}, rank
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]))
    else:
        torch.multiprocessing.spawn(train, nprocs=2)
