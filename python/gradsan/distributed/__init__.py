"""How ranks share a model, and the collectives by which their guards reach one verdict.

There is nothing to call here: make a guard on every rank. docs/ranks.md is the introduction, and these are
the rarer cases.

Finding the setup:
    The guard may be made before the model is wrapped, or without the wrapper as its `model`. At its first
    step it then looks for a DDP or FSDP1 wrapper among the process's objects. If it finds none, it assumes
    that all ranks average their gradients by hand, and acts as under plain DDP, except that each rank logs
    its own warnings.

    Under DDP, and on a device mesh that is wider than the parameters show, the ranks compare their
    parameters in one small all-reduce. That happens in `guard()`, or at the first step if the wrapping comes
    later. So every rank must make its guard at the same point.

    The guard spans the whole mesh that the parameters' mesh was sliced from, and takes the other axes to be
    replicas. If names or shapes differ along them, it raises and asks for a `process_group`. Pipeline stages
    with equal names and shapes cannot be told from replicas. The norms of the ranks in a `process_group` add
    up, except where DDP, FSDP or a mesh shows copies. Tensors of the same name are reported as one.

    A DTensor gradient whose placements differ from its parameter's, such as the partial sum of a
    sequence-parallel layer, is redistributed and replaces `.grad`. The optimizer would otherwise make that
    collective itself. A parameter that is itself a partial sum is refused.

What each rank sees:
    - `last.norm`, `.skipped`, `.reason`, `.bad`, `counts` and `guard_state_dict()` are the same on all ranks.
      `last.stats`, and the history's norms of single tensors, describe this rank's part.
    - Every rank has the incident and the NonFiniteError, with the figures of whole tensors. The notes are
      those of the rank where the fault was first seen.
    - Each rank restores its own buffers.
    - If one rank refuses a step, it raises its own error, and the others a ValueError that names it.
    - A rank that finds broken weights after an update warns at once. All ranks stop at the next step.
    - Rollback judges divergence by the mean of the first watched term over the ranks.

Plain DDP:
    With no all-reduce of the guard's own, a rank knows only what reaches it through the gradients. It alone
    sees a gradient that was changed after DDP's all-reduce, or a weight that broke on it. It names a buffer
    that went bad on it if the step is taken, and stops by itself if that happens at every step. If the step
    is skipped, only the first rank warns. One all-reduce a step closes these gaps. The guard makes it with
    `watch`, a closure, `name_ranks`, `rollback=True` or a Join, and when any rank trains a parameter that DDP
    does not average.

Loss terms, closures and `skip()`:
    The first call of `watch` must come at the same step on every rank, and may have no terms. After that,
    ranks may give different terms, or none. The values are pooled by name. A closure's result is not watched
    under a Join that leaves the guard out, nor on ranks that average by hand until they call `watch`.

    Where the guard makes its all-reduce, one rank may call `skip()` in place of `step()`, provided that it
    took part in the backward pass. All ranks then skip. They do the same if a closure raises on one rank
    after its backward pass. If it raises earlier, that rank only clears its gradients and raises, as it would
    without a guard, since the others are still in the backward pass's collectives.

`accumulate()`:
    Each call makes one all-reduce, and it is refused under a Join. Under DDP's `no_sync`, a bad pass costs
    only itself. If the last pass is the bad one, the guard averages the kept ones. FSDP with its gradient
    synchronization off holds the gradients elsewhere, so good passes of that step may be lost with a bad one.

Join:
    List the guard after its DDP, and in place of a ZeroRedundancyOptimizer. A rank that has run out of data
    then counts, learns limits and raises with the others. From then on, the guard makes its all-reduce
    outside the Join too. A Join without the guard, such as `model.join()`, works for plain DDP, but the
    ranks' counts then differ and each logs its own warnings. It is refused with `watch`, `name_ranks`, an
    "auto" limit or ZeroRedundancyOptimizer.

`wait=False`, where the guard makes its all-reduce:
    - Under NCCL the all-reduce does not hold up the host. On a GPU, warnings and errors come 48 steps late,
      so that all ranks collect their evidence and raise at the same step. Collecting it waits.
    - Any rank may read `last` or `counts` alone. The verdict is exact, but `last.bad` has only this rank's
      names, and nothing is logged or raised yet.
    - All that is outstanding is reported at a step in which every rank waits: the first, or the next after
      all ranks have read of a bad step. A load, or the end of the process, logs it with each rank's own
      evidence.
    - If one rank refuses a step, all skip it, and raise at the same later step.
    - The device tells loss terms apart by a hash of their names. With 10 terms, a wholly non-finite one
      passes for a partly finite one about once in 50,000 names. A step with over 64 terms waits.

Cost, for N ranks and T gradient tensors:
    A step that is skipped or repaired, or has a bad buffer, sends 128 + 24 N + 64 T bytes, the tensors' names
    once, and a few lines from each rank that has a bad term, buffer or weight to report. On a GPU with
    `wait=True`, a step with an all-reduce waits twice: for the scan, and for the all-reduce. If the guard's
    ranks are a part of the world that no single group holds, each all-reduce becomes one for each mesh axis.
"""
