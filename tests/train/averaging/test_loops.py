"""Ordinary one-device training loops end with the plain call's weights on any number of ranks."""

import copy
import io
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torchfoo as tfoo

LOOPS = []


def loop(*marks):
    def register(func):
        LOOPS.append(pytest.param(func, id=func.__name__, marks=marks))
        return func

    return register


def mlp(*widths):
    widths = widths or (4, 5, 4)
    layers = [(nn.Linear(a, b), nn.Tanh()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*(layer for pair in layers for layer in pair)).double()


def new_layer(width=4):
    return nn.Linear(width, width).double().to(tfoo.current_device())


def batches(size=7, **options):
    """Yield each batch with its weight. Shares are uneven, and the last leaves a rank without."""
    data = torch.randn(22, 4, dtype=torch.double, generator=torch.Generator().manual_seed(1))
    loader = tfoo.make_loader(data, size, seed=0, **options)
    for batch in loader:
        yield batch.to(tfoo.current_device()), loader.loss_weight


def fit(model, loss_of=None, optimizer=None, clips=False):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.05)
    for x, weight in batches():
        optimizer.zero_grad()
        loss = loss_of(x) if loss_of else model(x).square().mean()
        (loss * weight).backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
    return model


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.unused = mlp(4, 2), mlp(2, 4), mlp(2, 2)
        self.scale = nn.Parameter(torch.tensor(0.5, dtype=torch.double))
        self.beta = 0.1

    def forward(self, x):
        code = self.encoder(x)
        return self.decoder(code), self.unused(code)

    def training_step(self, x):
        return (self.decoder(self.encoder(x)) - x).square().mean() * self.beta


@loop()
def another_method():
    model = tfoo.make_ddp(Autoencoder())
    return fit(model, model.training_step)


@loop()
def a_submodule_and_a_bare_parameter():
    model = tfoo.make_ddp(Autoencoder())
    return fit(model, lambda x: (model.encoder[0](x) * model.scale).square().mean())


@loop()
def an_unused_output():
    model = tfoo.make_ddp(Autoencoder())
    return fit(model, lambda x: model(x)[0].square().mean())


@loop()
def parameters_by_name_and_a_plain_save():
    model = tfoo.make_ddp(mlp())
    chosen = [each for name, each in model.named_parameters() if name.startswith("0.")]
    fit(model, optimizer=torch.optim.SGD(chosen, lr=0.1))
    torch.save(model.state_dict(), file := io.BytesIO())
    fresh = mlp()
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return fresh


@loop()
def experts_that_differ_by_rank():
    experts = tfoo.make_ddp(nn.ModuleList(mlp(4, 1) for _ in range(9)))

    def loss_of(x):
        return torch.cat([experts[int(row[:8].argmax()) * 2](row) for row in x]).square().mean()

    return fit(experts, loss_of)


@loop()
def a_container_that_is_dropped():
    first, second = mlp(), mlp()
    tfoo.make_ddp(nn.ModuleList([first, second]))
    return fit(nn.Sequential(first, second))


@loop()
def freezing_and_unfreezing():
    model = tfoo.make_ddp(mlp().requires_grad_(False))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    for trained in (model[2], model, model[0]):
        model.requires_grad_(False)
        trained.requires_grad_(True)
        fit(model, optimizer=optimizer)
    return model


@loop()
def a_new_head_on_a_frozen_body():
    model = fit(tfoo.make_ddp(mlp())).requires_grad_(False)
    model[3] = new_layer()
    return fit(model, clips=True)


@loop()
def layers_and_parameters_that_are_added():
    model = fit(tfoo.make_ddp(mlp()))
    model.append(new_layer())
    model.insert(0, new_layer())
    model.insert(0, new_layer())
    model[0].bias = nn.Parameter(torch.ones_like(model[0].bias))
    return fit(model, clips=True)


@loop()
def only_an_inserted_layer_is_trained():
    model = tfoo.make_ddp(mlp().requires_grad_(False))
    model.insert(0, new_layer())
    return fit(model)


@loop()
def weights_that_are_assigned_by_a_load():
    model = fit(tfoo.make_ddp(mlp()))
    model.load_state_dict(mlp().to(tfoo.current_device()).state_dict(), assign=True)
    return fit(model, clips=True)


@loop()
def a_parametrization_after_make_ddp():
    model = tfoo.make_ddp(mlp())
    nn.utils.parametrizations.weight_norm(model[0])
    nn.utils.parametrizations.spectral_norm(model[2])
    return fit(model)


@loop()
def lazy_layers():
    model = tfoo.make_ddp(nn.LazyLinear(3, dtype=torch.double))
    model(torch.zeros(4, dtype=torch.double, device=tfoo.current_device()))
    return fit(model, clips=True)


@loop()
def a_conversion_after_make_ddp():
    return fit(tfoo.make_ddp(mlp().float()).double())


@loop()
def a_gradient_penalty():
    model = tfoo.make_ddp(mlp())

    def loss_of(x):
        scores = model(x.requires_grad_()).sum(1)
        (slopes,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
        return scores.mean() + (slopes.norm(dim=1) - 1).square().mean()

    return fit(model, loss_of)


@loop()
def a_penalty_on_the_weights_own_gradients():
    model = tfoo.make_ddp(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, weight in batches():
        optimizer.zero_grad()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using backward")
            (model(x).square().mean() * weight).backward(create_graph=True)
        penalty = sum(each.grad.square().sum() for each in model.parameters())
        optimizer.zero_grad()
        penalty.backward()
        optimizer.step()
    return model


@loop()
def several_backward_passes_for_one_forward_pass():
    model = tfoo.make_ddp(Autoencoder())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    for x, weight in batches():
        optimizer.zero_grad(set_to_none=False)
        first, second = model(x)
        (first.square().mean() * weight).backward(retain_graph=True)
        (second.mean() * weight).backward(inputs=list(model.encoder.parameters()))
        optimizer.step()
    return model


def checkpointed(use_reentrant):
    model = tfoo.make_ddp(nn.ModuleList(mlp() for _ in range(3)))

    def run(part, x):
        return checkpoint(part, x, use_reentrant=use_reentrant)

    def loss_of(x):
        x = run(model[0], run(model[0], x.requires_grad_()))
        rows = [run(lambda y: run(model[1], y), row) if row[0] > 0 else row for row in x]
        return run(model[2], torch.stack(rows)).square().mean()

    return fit(model, loss_of)


@loop()
def reentrant_checkpointing():
    return checkpointed(use_reentrant=True)


@loop()
def other_checkpointing():
    return checkpointed(use_reentrant=False)


@loop()
def a_buffer_that_holds_an_activation():
    model = tfoo.make_ddp(mlp())
    model.register_buffer("last", torch.zeros(5, dtype=torch.double, device=tfoo.current_device()))

    def loss_of(x):
        hidden = model[:2](x)
        model.last = hidden[0].detach()
        (0 * hidden.sum()).backward(retain_graph=True)
        return model[2:](hidden).square().mean()

    return fit(model, loss_of)


@loop()
def a_gan():
    generator, critic = tfoo.make_ddp(mlp()), tfoo.make_ddp(mlp(4, 3, 1))
    for_generator, for_critic = (torch.optim.Adam(m.parameters()) for m in (generator, critic))
    for x, weight in batches():
        fake = generator(x.sin())
        critic.zero_grad()
        (functional.softplus(-critic(x)).mean() * weight).backward()
        (functional.softplus(critic(fake.detach())).mean() * weight).backward()
        for_critic.step()
        generator.zero_grad()
        with tfoo.no_sync(critic):
            (functional.softplus(-critic(fake)).mean() * weight).backward()
        for_generator.step()
    return nn.ModuleList([generator, critic])


@loop()
def sharpness_aware_steps():
    model = tfoo.make_ddp(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, weight in batches():
        (model(x).square().mean() * weight).backward()
        offsets = [0.05 * each.grad / each.grad.norm() for each in model.parameters()]
        for each, offset in zip(model.parameters(), offsets, strict=True):
            each.data += offset
        optimizer.zero_grad()
        (model(x).square().mean() * weight).backward()
        for each, offset in zip(model.parameters(), offsets, strict=True):
            each.data -= offset
        optimizer.step()
        optimizer.zero_grad()
    return model


@loop()
def lbfgs():
    model = tfoo.make_ddp(mlp())
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    for x, weight in batches(11):

        def closure(x=x, weight=weight):
            optimizer.zero_grad()
            loss = (model(x) - x).square().mean() * weight
            loss.backward()
            return loss

        model.register_buffer("loss", optimizer.step(closure=closure).detach())
    return model


@loop()
def updates_by_hand():
    model = tfoo.make_ddp(mlp())
    for x, weight in batches():
        (model(x).square().mean() * weight).backward()
        with torch.no_grad():
            for each in model.parameters():
                each -= 0.1 * each.grad
                each.grad.detach_().zero_()
    return model


@loop()
def gradients_that_are_assigned_alike():
    model = tfoo.make_ddp(mlp())
    outside = nn.Parameter(torch.ones(4, dtype=torch.double, device=tfoo.current_device()))
    optimizer = torch.optim.SGD([*model.parameters(), outside], lr=0.1)
    for x, weight in batches():
        optimizer.zero_grad()
        (model(x * outside).square().mean() * weight).backward()
        outside.grad = tfoo.all_reduce(outside.grad)
        for each in model.parameters():
            each.grad = each.grad.clamp(-0.01, 0.01)
        optimizer.step()
    return model


@loop()
def evaluation_and_saliency_on_rank_zero():
    model = tfoo.make_ddp(mlp())
    model.register_buffer("codes", torch.ones(3, device=tfoo.current_device()))

    @tfoo.rank_zero_only
    def saliency(x):
        model(x).sum().backward()
        model.zero_grad()

    def loss_of(x):
        saliency(x)
        if tfoo.get_rank() == 0:
            torch.autograd.grad(model(x).sum(), list(model.parameters()))
            copy.deepcopy(model)(x).sum().backward()
            with tfoo.no_sync(model):
                model(x).sum().backward()
            model.zero_grad()
        return model(x).square().mean()

    with tfoo.rank_zero_first():
        model(torch.ones(4, dtype=torch.double, device=tfoo.current_device())).sum().backward()
    return fit(model, loss_of)


@loop()
def accumulation_that_ends_inside_no_sync():
    model = tfoo.make_ddp(Autoencoder())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    for index, (x, weight) in enumerate(batches()):
        with tfoo.no_sync(model, enabled=index != 2):
            output = model(x)[index % 2]  # the pass that averages misses a head
            (output.square().mean() * weight).backward()
        if index >= 2:
            optimizer.step()
            optimizer.zero_grad()
    return model


@loop()
def a_gradient_scaler():
    model = tfoo.make_ddp(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(tfoo.current_device().type)
    for index, (x, weight) in enumerate(batches()):
        optimizer.zero_grad()
        overflow = torch.inf if (index, tfoo.get_rank()) == (1, 0) else 1
        scaler.scale(model(x).square().mean() * weight * overflow).backward()
        scaler.step(optimizer)
        scaler.update()
    return model


@loop()
def a_contrastive_loss():
    model = tfoo.make_ddp(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, _ in batches(11):
        optimizer.zero_grad()
        codes = tfoo.all_concat(model(x))
        (codes @ codes.T).logsumexp(1).mean().backward()
        optimizer.step()
    return model


@loop()
def zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = tfoo.make_ddp(mlp())
    if not dist.is_initialized():
        return fit(model)
    return fit(model, None, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.05))


@loop(pytest.mark.cpu)  # the simulated GPUs have no sparse tensors
def sparse_gradients():
    tables = nn.ModuleList(nn.Embedding(4, 4, sparse=True).double() for _ in range(3))
    tfoo.make_ddp(tables)

    def loss_of(x):
        rows = [tables[0](row.argmax()) for row in x]
        rows += [tables[1](row.argmin()) if row[0] > 1 else row for row in x]
        rows += [tables[2].weight @ row if row[0] > 1 else tables[2](row.argmin()) for row in x]
        return torch.stack(rows).square().mean()

    fit(tables, loss_of, torch.optim.SGD(tables.parameters(), lr=0.1))
    assert tables[0].weight.grad.is_sparse
    return tables


@loop()
def complex_tied_empty_and_mixed_parameters():
    model = nn.Sequential(*(nn.Linear(4, 4, dtype=torch.cdouble) for _ in range(2)))
    model[1].weight = model[0].weight
    model.real = nn.Parameter(torch.ones(4, dtype=torch.double))
    model.empty = nn.Parameter(torch.ones(0, 3, dtype=torch.double))
    tfoo.make_ddp(model)
    return fit(model, lambda x: model(x * model.real + 1j).conj().abs().mean() + model.empty.sum())


@loop()
def gradients_that_autograd_puts_on_one_storage():
    model = nn.ParameterList(torch.randn(4, dtype=torch.double) for _ in range(2))
    tfoo.make_ddp(model)

    def loss_of(x):
        first, second = (each.view(1, 4) for each in model)
        both = first + second
        rows = [row * (both if row[0] > -0.5 else first) for row in x]
        return torch.cat(rows).square().mean()

    return fit(model, loss_of)


@loop()
def channels_last():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Conv2d(3, 3, 1)).double()
    tfoo.make_ddp(model.to(memory_format=torch.channels_last))
    fit(model, lambda x: model(x.repeat(1, 2).view(-1, 2, 2, 2)).square().mean())
    assert model[0].weight.grad.stride() == model[0].weight.stride()
    return model


@loop(pytest.mark.slow)
def compiled_model_and_step():
    model = tfoo.make_ddp(mlp())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)

    @torch.compile(backend="aot_eager")
    def step(x, weight):
        optimizer.zero_grad()
        (compiled(x).square().mean() * weight).backward()
        optimizer.step()

    for x, weight in batches():
        step(x, weight)
    return model


@loop()
def torchs_ddp_takes_over():
    model = tfoo.make_ddp(mlp())
    if dist.is_initialized():
        wrapper = nn.parallel.DistributedDataParallel(model)
        assert not model[0].weight._post_accumulate_grad_hooks
        return fit(wrapper).module
    return fit(model)


@loop()
def options_give_torchs_wrapper():
    wrapper = tfoo.make_ddp(model := mlp(), bucket_cap_mb=1)
    assert isinstance(wrapper, nn.parallel.DistributedDataParallel) == dist.is_initialized()
    fit(wrapper)
    return model


@loop()
def make_fsdp_takes_over():
    return fit(tfoo.make_fsdp(fit(tfoo.make_ddp(mlp()))))


@loop()
def fully_shard_takes_over():
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    model = tfoo.make_ddp(mlp())
    if dist.is_initialized():
        fully_shard(model, mesh=DeviceMesh.from_group(dist.group.WORLD, tfoo.current_device().type))
        model.set_force_sum_reduction_for_comms(True)
    return fit(model)


def weights_after(train):
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        weights = train().state_dict()
    ours = [each for each in caught if "site-packages" not in each.filename]
    assert not ours, [str(each.message) for each in ours]
    weights = {k: getattr(v, "full_tensor", v.detach)().cpu() for k, v in weights.items()}
    return tfoo.all_gather(weights)


@pytest.mark.parametrize("train", LOOPS)
def test_a_loop_ends_with_the_plain_calls_weights(train, shared_ranks):
    (expected,) = weights_after(train)
    for world_size in (2, 3):
        first, *others = shared_ranks(world_size).run(weights_after, train)
        torch.testing.assert_close(first, expected, rtol=0, atol=1e-9)
        torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)
