"""Runs that end well unprotected, though their loss looks alarming on the way."""

import copy
import math
from dataclasses import replace

import diverging
import tasks
import torch
from tasks import Task, adam, digits, mlp, supervised
from torch import nn
from torch.nn import functional as F


def changed_task():
    """Halfway, each class gets another label."""
    return tasks.classifier(lambda progress, images, labels: (images, (labels + (progress > 0.5)) % 10))


def changed_inputs():
    """The images are turned by a right angle, twice."""

    def turned(progress, images, labels):
        return images.rot90(min(int(3 * progress), 2), (2, 3)), labels

    return tasks.classifier(turned)


def harder_data():
    """A curriculum: the noise on the images grows all the time."""

    def noisy(progress, images, labels):
        return images + 0.6 * progress * torch.randn_like(images), labels

    return tasks.classifier(noisy)


def growing_penalty():
    """The weight of a VAE's KL term rises from 0 to 4."""
    weight = 0

    def loss(progress):
        nonlocal weight
        weight = 4 * progress
        return task.loss(progress)

    task = tasks.vae(lambda: weight)
    return replace(task, loss=loss)


def late_penalty():
    """An L1 penalty is switched on halfway."""
    task = tasks.convnet()

    def loss(progress):
        size = sum(weight.abs().sum() for weight in task.model.parameters())
        return task.loss(progress) + (progress > 0.5) * 3e-3 * size

    return replace(task, loss=loss)


def warm_restarts():
    """Each of four cosine cycles starts at a rate that throws the loss up."""
    task = diverging.adam_perceptron()
    return replace(
        task, steps=800, schedule=lambda progress: 3 * (1 + math.cos(math.pi * (4 * progress % 1)))
    )


def one_cycle():
    """At the peak of the rate the loss climbs, and it comes down as the rate does."""
    task = diverging.sgd_perceptron()
    return replace(task, steps=800, schedule=lambda progress: 3 * diverging.warm_up(1, progress))


def memorisation():
    """The loss falls to nearly zero, with bursts as the model forgets a few images and learns them again."""
    model = mlp(64, 128, 10)
    return replace(supervised(model, adam(model, 1e-2), digits(), 16), steps=2000)


def pruning():
    """Three times, half of the remaining weights are cut."""
    task, cuts = tasks.classifier(), 0
    weights = [task.model[1].weight.detach(), task.model[3].weight.detach()]
    masks = [torch.ones_like(weight) for weight in weights]

    def loss(progress):
        nonlocal cuts
        if int(4 * progress) > cuts:
            cuts += 1
            masks[:] = [weight.abs() > weight.abs().quantile(1 - 0.5**cuts) for weight in weights]
        for weight, mask in zip(weights, masks, strict=True):
            weight.mul_(mask)
        return task.loss(progress)

    return replace(task, loss=loss, steps=600)


def gan():
    """Both networks are protected. The score is minus the error in each pixel's mean and deviation."""
    generator, critic, (images, _) = mlp(16, 64, 64).append(nn.Sigmoid()), mlp(64, 64, 1), tasks.pixels()

    def fakes(count=32):
        return generator(torch.randn(count, 16))

    def critic_loss(progress):
        real = images[torch.randint(len(images), (32,))]
        return (F.softplus(-critic(real)) + F.softplus(critic(fakes().detach()))).mean()

    def score():
        return -torch.dist(*(torch.cat(torch.std_mean(some, 0)) for some in (fakes(1000), images))).item()

    opponent = Task(critic, adam(critic, 2e-3, betas=(0.5, 0.999)), critic_loss, score)
    optimizer = adam(generator, 2e-3, betas=(0.5, 0.999))
    return Task(
        generator, optimizer, lambda _: F.softplus(-critic(fakes())).mean(), score, 600, opponent=opponent
    )


def policy_gradient():
    """REINFORCE, paid for naming a digit. Its loss starts low, rises as rewards come, and falls again."""

    def criterion(logits, labels):
        actions = F.gumbel_softmax(logits.detach()).argmax(1)
        advantages = (actions == labels).float() - 0.1
        return (F.cross_entropy(logits, actions, reduction="none") * advantages).mean()

    model = mlp(64, 64, 10)
    return replace(supervised(model, adam(model, 3e-3), digits(), 64, criterion=criterion), steps=600)


def q_learning():
    """Steers a point to the origin. The loss jumps at each copy to the target network."""
    model, moves, copies = mlp(2, 64, 4), torch.tensor([[1, 0], [-1, 0], [0, 1], [0, -1]]) / 5, 0
    target = copy.deepcopy(model).requires_grad_(False)

    def loss(progress):
        nonlocal copies
        if int(12 * progress) > copies:
            copies += 1
            target.load_state_dict(model.state_dict())
        places, actions = 2 * torch.rand(32, 2) - 1, torch.randint(4, (32,))
        reached = places + moves[actions]
        wanted = 2 - reached.norm(dim=1) + 0.9 * target(reached).amax(1)
        return F.mse_loss(model(places)[range(32), actions], wanted)

    def score():
        places = 2 * torch.rand(500, 2) - 1
        for _ in range(10):
            places += moves[model(places).argmax(1)]
        return (2 - places.norm(dim=1)).mean().item()

    return Task(model, adam(model, 1e-2), loss, score, 600)


# The constants of recovery were settled on the first half. Do not tune on the second.
TUNING = {
    "labels change": changed_task,
    "growing KL weight": growing_penalty,
    "one cycle": one_cycle,
    "memorisation": memorisation,
    "GAN": gan,
    "Q-learning": q_learning,
    "harder data": harder_data,
}
HELD_OUT = {
    "inputs change": changed_inputs,
    "late L1 penalty": late_penalty,
    "warm restarts": warm_restarts,
    "pruning": pruning,
    "policy gradient": policy_gradient,
    "negative loss": tasks.flow,
    "regression, RMSprop": tasks.regression,
}
