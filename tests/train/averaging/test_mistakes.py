"""A mistake that would let the ranks' weights differ is an error in every rank. Nothing else is."""

import copy
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from support import run, torchrun, write
from torch import nn

import torchfoo as tfoo


def own():
    generator = torch.Generator().manual_seed(time.time_ns() + tfoo.get_rank())
    return torch.randn(8, 4, generator=generator).to(tfoo.current_device())


def same():
    return torch.randn(8, 4).to(tfoo.current_device())


def averaged(layers=2, **options):
    return tfoo.make_ddp(nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers))), **options)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def fit(forward, optimizer, batch=own, steps=6):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = forward(batch()).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()  # lets the samples from a GPU arrive


def a_parameter_outside_the_model():
    model, scale = averaged(), nn.Parameter(torch.ones(4, device=tfoo.current_device()))
    fit(lambda x: model(x) * scale, torch.optim.SGD([*model.parameters(), scale]), steps=1)


def assigned_gradients(on_ranks=(0, 1, 2)):
    model = averaged()
    model(own()).sum().backward()
    if tfoo.get_rank() in on_ranks:
        (model[1].bias.grad,) = torch.autograd.grad(model(own()).square().sum(), model[1].bias)
    sgd(model).step()


def a_gradient_that_one_rank_assigns():
    assigned_gradients(on_ranks=[1])


def a_scheduler_that_goes_by_the_local_loss():
    optimizer = sgd(model := averaged())
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    for step in range(3):
        fit(model, optimizer, steps=1)
        scheduler.step(step if tfoo.get_rank() == 1 else -step)


def an_extra_backward_pass():
    model = averaged()
    for _ in range(1 + (tfoo.get_rank() == 0)):
        model(own()).sum().backward()
    sgd(model).step()


def a_skipped_batch():
    optimizer, loader = sgd(model := averaged()), tfoo.make_loader(torch.ones(24, 4), 6)
    for index, x in enumerate(loader):
        if (index, tfoo.get_rank()) != (1, 1):
            fit(model, optimizer, lambda x=x: x.to(tfoo.current_device()), steps=1)


def a_constant_loss_in_one_rank():
    model = averaged()
    (torch.zeros((), requires_grad=True) if tfoo.get_rank() else model(own()).sum()).backward()
    sgd(model).step()


def weights_that_one_rank_changes_late():
    optimizer = sgd(model := averaged(layers=10))
    fit(model, optimizer, steps=20)
    model[7].bias.data += 0.01 * tfoo.get_rank()
    fit(model, optimizer)


def a_local_update_by_hand():
    model = averaged()
    for _ in range(5):
        model.zero_grad()
        (loss := model(own()).square().mean()).backward()
        for each in model.parameters():
            each.data -= 0.1 * loss.item() * each.grad


def an_embedding_with_max_norm():
    table = tfoo.make_ddp(nn.Embedding(3, 4, max_norm=0.1))
    fit(table, sgd(table), lambda: torch.tensor(tfoo.get_rank(), device=tfoo.current_device()))


def a_new_layer_that_differs():
    torch.manual_seed(tfoo.get_rank())
    (model := averaged()).append(nn.Linear(4, 1).to(tfoo.current_device()))
    model(own()).sum().backward()


def a_new_layer_in_one_rank():
    model = averaged()
    if tfoo.get_rank() == 1:
        model.append(nn.Linear(4, 1).to(tfoo.current_device()))
    model(own()).sum().backward()


def a_lazy_layer_first_run_in_a_step():
    model = tfoo.make_ddp(nn.LazyLinear(2))
    for x in tfoo.make_loader(torch.ones(6, 4), 6):
        model(x.to(tfoo.current_device())).sum().backward()


def clipping_before_the_averaging():
    with tfoo.no_sync(model := averaged()):
        model(own()).sum().backward()
    model[0].weight.grad.clamp_(-0.1, 0.1)
    sgd(model).step()


def a_step_inside_the_backward_pass():
    optimizer = sgd(model := averaged())
    model[0].bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    model(own()).sum().backward()


def a_parameter_outside_the_model_in_a_closure():
    model, scale = averaged(), nn.Parameter(torch.ones(4, device=tfoo.current_device()))
    optimizer = torch.optim.SGD([*model.parameters(), scale])
    optimizer.step(lambda: (model(own()) * scale).sum().backward())


def a_new_frozen_layer_that_differs():
    torch.manual_seed(tfoo.get_rank())
    (model := averaged()).append(nn.Linear(4, 1).to(tfoo.current_device()).requires_grad_(False))
    model(own()).sum().backward()


MISTAKES = {
    a_parameter_outside_the_model_in_a_closure: "Put it in the model",
    a_new_frozen_layer_that_differs: "2.bias is new.*Call make_ddp again",
    a_parameter_outside_the_model: r"shape \(4,\).*Put it in the model, or pass its module to make",
    assigned_gradients: "gradient of 1.bias differs.*average it with tfoo.all_reduce",
    a_gradient_that_one_rank_assigns: "gradient of 1.bias differs",
    a_scheduler_that_goes_by_the_local_loss: r"lr differs.*rank 1 has 0.01.*all_reduce\(loss\)",
    an_extra_backward_pass: "rank 0 is in a backward pass.*don't skip one.*no_sync",
    a_skipped_batch: "different batches.*don't skip one.*no_sync",
    a_constant_loss_in_one_rank: "rank 1 is in an optimizer step.*constant loss",
    weights_that_one_rank_changes_late: "drifted apart in 7.bias.*Likely causes",
    a_local_update_by_hand: "drifted apart",
    an_embedding_with_max_norm: "drifted apart in weight.*max_norm",
    a_new_layer_that_differs: "2.bias is new.*Call make_ddp again",
    a_new_layer_in_one_rank: "2.bias is new.*Call make_ddp again",
    a_lazy_layer_first_run_in_a_step: "Call make_ddp again.*lazy layer",
    clipping_before_the_averaging: "0.weight has been changed.*outside no_sync",
    a_step_inside_the_backward_pass: "steps during a backward pass",
}


@pytest.mark.parametrize("program", MISTAKES)
def test_a_mistake_is_an_error_in_every_rank_that_names_the_fix(program, shared_ranks):
    def fails():
        with pytest.raises(RuntimeError, match=MISTAKES[program]):
            program()
        return tfoo.all_gather(tfoo.get_rank())  # so the group is still in step

    for world_size in (2, 3):
        assert shared_ranks(world_size).run(fails) == list(range(world_size))


def fewer_batches_and_then(ending):
    model = averaged()
    fit(model, sgd(model), steps=1 + (tfoo.get_rank() != 1))
    ending()


@pytest.mark.parametrize(
    "ending",
    [
        int,
        tfoo.barrier,
        lambda: tfoo.all_reduce(1),
        lambda: next(iter(tfoo.make_loader(range(3), 3))),
    ],
    ids=["return", "barrier", "all_reduce", "loader"],
)
def test_a_rank_that_has_gone_on_without_a_backward_pass_is_named(ending):
    with pytest.raises(tfoo.WorkerStuckError, match=r"don't skip one.*no_sync") as caught:
        tfoo.parallelize(3)(fewer_batches_and_then)(ending)
    assert caught.value.rank == 1


def test_a_skipped_batch_is_named_if_the_loader_exchanges_counts():
    def work():
        model, loader = averaged(), tfoo.make_loader(torch.ones(8, 4), 2, count=len)
        for x in loader:
            if tfoo.get_rank() == 0:
                model(x.to(tfoo.current_device())).sum().backward()

    with pytest.raises(tfoo.WorkerStuckError, match="don't skip one"):
        tfoo.parallelize(2)(work)()


@pytest.mark.slow
@pytest.mark.leaves_files
def test_under_torchrun_a_missed_backward_pass_ends_the_job():
    source = """
        @tfoo.parallelize()
        def work():
            model = tfoo.make_ddp(torch.nn.Linear(1, 1))
            if tfoo.get_rank() == 0:
                model.bias.sum().backward()
            tfoo.barrier()
        work()
    """
    done = run(*torchrun("--nproc-per-node=2"), write(source), check=False)
    assert done.returncode and "no_sync" in done.stderr


@pytest.mark.slow
@pytest.mark.cpu
def test_compiled_autograd_is_refused():
    def work():
        model = averaged()
        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(lambda x: model(x).sum().backward(), backend="aot_eager")(own())

    with pytest.raises(RuntimeError, match="Turn compiled_autograd off"):
        tfoo.parallelize(2)(work)()


def test_a_kept_model_trains_on_after_one_rank_has_failed_ahead_of_a_step():
    def build():
        model = tfoo.make_ddp(nn.Sequential(nn.Linear(4, 50), nn.Linear(50, 1)))
        return model, sgd(model)

    def fail(state):
        state[0](own()).sum().backward()
        assert tfoo.get_rank() == 0
        state[1].step()

    with tfoo.Ranks(2, grace_period=1) as ranks:
        state = ranks.keep(build)
        with pytest.raises(AssertionError):
            ranks.run(fail, state)
        ranks.run(lambda state: fit(*state), state)


def same_batches():
    fit(model := averaged(), sgd(model), same)


def same_batches_twice():
    same_batches()
    same_batches()


def same_batches_in_eval_mode():
    fit(model := averaged().eval(), sgd(model), same)


def constant_inputs():
    fit(model := averaged(), sgd(model), lambda: torch.ones(8, 4, device=tfoo.current_device()))


def the_same_validation_data():
    model = averaged().eval()
    for _ in range(6):
        model(same())
    fit(model.train(), sgd(model))


def inputs_that_are_mostly_padding():
    def batch():
        rows = torch.zeros(50_000, 4, device=tfoo.current_device())
        rows[0, 0], rows[0, 1] = torch.rand(()).item(), own()[0, 0]
        return rows

    fit(model := averaged(), sgd(model), batch)


def a_gan_with_the_same_noise():
    generator, critic = averaged(), averaged()
    fit(lambda x: critic(generator(same())) - critic(x), sgd(critic))


def torchs_wrapper_with_join():
    optimizer = sgd(wrapper := averaged(bucket_cap_mb=1))
    for _ in range(4):
        with wrapper.join():
            fit(wrapper, optimizer, steps=1 + 2 * tfoo.get_rank())


def torchs_wrapper_on_a_subgroup():
    fit(wrapper := averaged(process_group=dist.new_subgroups(1)[0]), sgd(wrapper), same)


def one_optimizer_for_the_model_and_for_torchs_wrapper():
    model, wrapper = averaged(), averaged(bucket_cap_mb=1)
    fit(lambda x: model(wrapper(x)), sgd(nn.ModuleList([model, wrapper])))


def local_sgd():
    optimizer = sgd(model := averaged())
    with tfoo.no_sync(model):
        fit(model, optimizer, steps=1 + tfoo.get_rank())
    fit(model, optimizer)


def a_perturbation_that_is_each_ranks_own():
    optimizer = sgd(model := averaged())
    for _ in range(6):
        before = copy.deepcopy(model.state_dict())
        model[0].weight.data += own()[:4]
        model(own()).mean().backward()
        model(own()).mean().backward()
        model.load_state_dict(before)
        optimizer.step()


def a_probe_that_rank_zero_trains_alone():
    fit(model := averaged(), sgd(model))
    if tfoo.get_rank() == 0:
        probe = nn.Linear(4, 1).to(tfoo.current_device())
        fit(lambda x: probe(model(x).detach()), sgd(probe))


def a_probe_that_rank_zero_attaches_to_the_model():
    model = averaged()
    if tfoo.get_rank() == 0:
        model[0].probe = nn.Linear(4, 1)
    fit(model, sgd(model[1]))


def rank_zero_loads_its_best_weights():
    best = copy.deepcopy((model := averaged()).state_dict())
    fit(model, sgd(model), steps=2)
    tfoo.rank_zero_only(model.load_state_dict)(best)


def make_ddp_again_after_a_new_layer():
    torch.manual_seed(tfoo.get_rank())
    (model := averaged()).append(nn.Linear(4, 1))
    fit(tfoo.make_ddp(model), sgd(model))


def a_backward_pass_that_fails_in_every_rank():
    optimizer = sgd(model := averaged())
    hidden = model[0](own())
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model[1](hidden).sum().backward()
    fit(model, optimizer)


def caught(program):
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        program()
    ours = [each for each in found if "make_ddp" in str(each.message)]
    return tfoo.all_concat([(each.category, each.filename, str(each.message)) for each in ours])


@pytest.mark.parametrize("program", [same_batches, same_batches_twice, same_batches_in_eval_mode])
def test_training_on_the_same_batches_gets_one_warning_at_the_users_line(program, shared_ranks):
    ((category, file, text),) = shared_ranks(2).run(caught, program)
    assert (category, file) == (UserWarning, __file__) and "make_loader" in text


@pytest.mark.parametrize(
    "program",
    [
        constant_inputs,
        the_same_validation_data,
        inputs_that_are_mostly_padding,
        a_gan_with_the_same_noise,
        torchs_wrapper_with_join,
        torchs_wrapper_on_a_subgroup,
        one_optimizer_for_the_model_and_for_torchs_wrapper,
        local_sgd,
        a_perturbation_that_is_each_ranks_own,
        a_probe_that_rank_zero_trains_alone,
        a_probe_that_rank_zero_attaches_to_the_model,
        rank_zero_loads_its_best_weights,
        make_ddp_again_after_a_new_layer,
        a_backward_pass_that_fails_in_every_rank,
    ],
)
def test_a_correct_program_gets_no_error_and_no_warning(program, shared_ranks):
    assert shared_ranks(2).run(caught, program) == []
