"""`make_ddp` warns of the two classic mistakes, once, and of nothing else."""

import copy
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchfoo as tfoo


def own():
    generator = torch.Generator().manual_seed(time.time_ns() + tfoo.get_rank())
    return torch.randn(8, 4, generator=generator).to(tfoo.current_device())


def same():
    return torch.randn(8, 4).to(tfoo.current_device())


def fit(forward, optimizer, batch=own, steps=8):
    for _ in range(steps):
        optimizer.zero_grad()
        forward(batch()).square().mean().backward()
        optimizer.step()
        next(iter(optimizer.param_groups[0]["params"])).sum().item()  # notes on a GPU arrive


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def wrapped(**options):
    return tfoo.make_ddp(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), **options)


def same_batches():
    fit(ddp := wrapped(), sgd(ddp), same)


def same_batches_twice():
    same_batches()
    same_batches()


def same_batches_compiled():
    fit(torch.compile(ddp := wrapped(), backend="eager"), sgd(ddp), same)


def same_batches_in_eval_mode():
    fit(ddp := wrapped().eval(), sgd(ddp), same)


def inner_module():
    ddp = wrapped()
    with torch.no_grad():
        ddp(own())
    fit(ddp.module, sgd(ddp))


def a_layer_added_late():
    (ddp := wrapped()).module.append(nn.Linear(1, 1).to(tfoo.current_device()))
    fit(ddp, sgd(ddp))


def healthy():
    fit(ddp := wrapped(), sgd(ddp))
    assert not ddp.module._forward_pre_hooks  # the model may be copied or saved


def constant_inputs():
    fit(ddp := wrapped(), sgd(ddp), lambda: torch.ones(8, 4, device=tfoo.current_device()))


def the_same_validation_data():
    ddp = wrapped().eval()
    for _ in range(6):
        ddp(same())
    fit(ddp.train(), sgd(ddp))


def inputs_that_are_mostly_padding():
    def batch():
        rows = torch.zeros(50_000, 4, device=tfoo.current_device())
        rows[0, 0], rows[0, 1] = torch.rand(()).item(), own()[0, 0]
        return rows

    fit(ddp := wrapped(), sgd(ddp), batch)


def accumulation():
    def two_passes(batch):
        with tfoo.no_sync(ddp):
            ddp(own()).mean().backward()
        return ddp(batch)

    fit(two_passes, sgd(ddp := wrapped()))


def join():
    optimizer = sgd(ddp := wrapped())
    for _ in range(4):
        with ddp.join():
            fit(ddp, optimizer, steps=1 + 2 * tfoo.get_rank())


def local_sgd_through_no_sync():
    def unsynced(batch):
        with tfoo.no_sync(ddp):
            return ddp(batch)

    fit(unsynced, optimizer := sgd(ddp := wrapped()), steps=1)
    fit(ddp, optimizer)


def local_sgd_through_a_hook():
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local

    state = local.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=1)
    (ddp := wrapped()).register_comm_hook(state, local.post_localSGD_hook)
    fit(ddp, sgd(ddp))


def zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    fit(ddp := wrapped(), ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.SGD, lr=0.1))


def a_gan():
    maker, judge = tfoo.make_ddp(nn.Linear(4, 4)), wrapped()
    optimizers = sgd(maker), sgd(judge)
    for _ in range(6):
        fit(lambda x: judge(x) - judge(maker(own()).detach()), optimizers[1], steps=1)
        fit(lambda x: judge(maker(x)), optimizers[0], steps=1)


def a_subgroup():
    fit(ddp := wrapped(process_group=dist.new_subgroups(1)[0]), sgd(ddp), same)


def rank_zero_loads_its_best_weights():
    best = copy.deepcopy((ddp := wrapped()).state_dict())
    fit(ddp, sgd(ddp), steps=2)
    tfoo.rank_zero_only(ddp.load_state_dict)(best)


def compiled_with_no_graph_break():
    def breaks(wrap):
        torch._dynamo.reset()
        counters = torch._dynamo.utils.counters
        counters.clear()
        ddp = wrap(nn.Linear(4, 1).to(tfoo.current_device()))
        optimizer, compiled = sgd(ddp), torch.compile(lambda x: ddp(x.sin()).cos(), backend="eager")
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        fit(compiled, optimizer)
        return set(counters["graph_break"]), counters["stats"]["unique_graphs"]

    plain = breaks(nn.parallel.DistributedDataParallel)
    assert breaks(tfoo.make_ddp) == plain


def caught(program):
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        program()
    ours = [each for each in found if "make_ddp" in str(each.message)]
    return tfoo.all_concat([(each.category, each.filename, str(each.message)) for each in ours])


@pytest.mark.usefixtures("start_method")
def test_each_call_with_a_mistake_gets_one_warning_at_the_users_line():
    same_ones = same_batches, same_batches_twice, same_batches_in_eval_mode
    cases = [(program, "make_loader") for program in same_ones]
    cases += [(inner_module, "'0.weight'"), (a_layer_added_late, "'2.weight'")]
    with tfoo.Ranks(2) as ranks:
        for program, words in cases:
            ((category, file, text),) = ranks.run(caught, program)
            assert (category, file) == (UserWarning, __file__) and words in text


def test_correct_programs_get_none():
    programs = [healthy, constant_inputs, the_same_validation_data, inputs_that_are_mostly_padding]
    programs += [accumulation, join, local_sgd_through_no_sync, local_sgd_through_a_hook]
    programs += [zero_redundancy, a_gan, a_subgroup, rank_zero_loads_its_best_weights]
    with tfoo.Ranks(2) as ranks:
        assert [each for each in programs if ranks.run(caught, each)] == []


@pytest.mark.slow
def test_compiled_models():
    with tfoo.Ranks(2) as ranks:
        assert ranks.run(caught, compiled_with_no_graph_break) == []
        assert len(ranks.run(caught, same_batches_compiled)) == 1


def test_no_rank_waits_for_another_to_take_notes():
    def alone_first():
        ddp = wrapped(broadcast_buffers=False)
        with tfoo.rank_zero_first():
            fit(ddp.module, sgd(ddp))

    assert len(tfoo.parallelize(2)(caught)(alone_first)) == 1
