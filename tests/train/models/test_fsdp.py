"""`make_fsdp` trains the same model on any number of ranks, and across a resume."""

import copy
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchfoo as tfoo

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
DATA = torch.linspace(-1, 1, 20 * 2 * 4).view(20, 2, 4).double().sin()


def net():
    """Its third and fourth layers are tied, and the last has fewer rows than there are ranks."""
    layers = nn.Linear(4, 7), nn.ReLU(inplace=True), nn.Linear(7, 7), nn.Linear(7, 7)
    model = nn.Sequential(*layers, nn.Dropout(), nn.Linear(7, 1)).double()
    model[3].weight = model[2].weight
    model.register_buffer("scale", torch.rand(()).double(), persistent=False)
    return model


def loss_of(model, batch):
    return (model(batch.to(tfoo.current_device())) * model.scale - 1).square().mean()


def llama():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=31,
        hidden_size=16,
        intermediate_size=20,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config).double()


def llamas_loss(model, batch):
    tokens = batch.flatten(1).mul(30).abs().long().to(tfoo.current_device())
    logits = model(tokens, use_cache=False).logits
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def train(build, loss, path, epochs, **options):
    torch.manual_seed(0)
    with torch.device("meta" if tfoo.get_rank() else "cpu"):
        model = build()
    assert tfoo.make_fsdp(model, **options) is model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loader = tfoo.make_loader(DATA, 9, micro_batch_size=3, shuffle=True, seed=0)
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    tfoo.load_checkpoint(path, state)
    for _ in range(loader.epoch, epochs):
        for step in loader:
            for batch in step.micro_batches(model):
                (loss(model, batch) * loader.loss_weight).backward()
            optimizer.step()
            optimizer.zero_grad()
    tfoo.save_checkpoint(path, state)


def weights(path):
    return torch.load(path, weights_only=True)["model"]


@pytest.mark.parametrize(
    ("build", "loss", "tied", "within"),
    [
        (net, loss_of, ("2.weight", "3.weight"), 1e-12),
        pytest.param(
            llama,
            llamas_loss,
            ("lm_head.weight", "model.embed_tokens.weight"),
            1e-6,  # its norms work in float32
            marks=pytest.mark.integration,
        ),
    ],
    ids=["sequential", "llama"],
)
def test_the_weights_are_the_same_on_any_ranks_and_across_a_resume(build, loss, tied, within):
    for ranks in (1, 2, 3):
        tfoo.parallelize(ranks)(train)(build, loss, f"{ranks}.pt", 3)
    for epochs, ranks in enumerate((3, 1, 2), 1):
        tfoo.parallelize(ranks)(train)(build, loss, "mixed.pt", epochs)
    for path in ("2.pt", "3.pt", "mixed.pt"):
        found = weights(path)
        torch.testing.assert_close(found, weights("1.pt"), rtol=0, atol=within)
        assert found[tied[0]].data_ptr() == found[tied[1]].data_ptr()
    assert not tfoo.is_distributed()


def test_the_gradient_is_that_of_a_plain_loop():
    def step(model, shard):
        data = tfoo.shard(DATA).to(tfoo.current_device())
        shard(model)(data).square().mean().backward()

    plain = copy.deepcopy(model := net().eval())
    tfoo.parallelize(2)(step)(model, tfoo.make_fsdp)
    plain(DATA).square().mean().backward()
    for found, expected in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad)


class Recomputed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)

    def forward(self, x):
        assert x.dtype == self.inner.weight.dtype == torch.float32
        return checkpoint(self.inner, x, use_reentrant=False).tanh()


@pytest.mark.parametrize("ranks", [1, 2])
def test_mixed_precision_is_the_same_in_a_world_of_one(ranks):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    @tfoo.parallelize(ranks)
    def step(model):
        tfoo.make_fsdp(model, mp_policy=MixedPrecisionPolicy(param_dtype=torch.float32))
        output = model(DATA.to(tfoo.current_device()))
        output.sum().backward()
        return output.detach().cpu()

    model = nn.Sequential(Recomputed(), Recomputed()).double()
    narrow = copy.deepcopy(model).float()
    expected = narrow(DATA.float())
    expected.sum().backward()
    torch.testing.assert_close(step(model), expected)
    found = model[0].inner.weight.grad.cpu()
    torch.testing.assert_close(found, narrow[0].inner.weight.grad.double(), rtol=1e-5, atol=1e-5)
    assert model[0].inner.cpu()(DATA).dtype == torch.float64  # the policy has ended with the call


@pytest.mark.usefixtures("start_method")
def test_an_optimizer_from_before_goes_on_with_the_shards():
    def fit(self):
        tfoo.make_fsdp(self.model)
        self.optimizer.zero_grad()
        loss_of(self.model, tfoo.shard(DATA)).backward()
        self.optimizer.step()

    model = net().eval()
    trainer = types.SimpleNamespace(model=model, optimizer=torch.optim.Adam(model.parameters()))
    alone, names = copy.deepcopy(trainer), set(vars(model))
    for _ in range(3):
        tfoo.parallelize(2)(fit)(trainer)
        tfoo.parallelize(1)(fit)(alone)
    torch.testing.assert_close(model.state_dict(), alone.model.cpu().state_dict())
    assert set(vars(model)) == names
    assert not any(part._forward_hooks for part in model.modules())


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(2, 2)
        inner = nn.ModuleList([nn.Linear(2, 2)])
        self.layers = nn.ModuleList([nn.Sequential(nn.Linear(2, 2)), inner, nn.Tanh()])


@tfoo.parallelize(2)
def test_which_modules_are_blocks():
    from torch.distributed.fsdp import FSDPModule

    def blocks(choose):
        model = Stack()
        tfoo.make_fsdp(model, choose(model))
        return [name for name, part in model.named_modules() if isinstance(part, FSDPModule)]

    assert blocks(lambda model: None) == ["", "layers.0", "layers.1.0"]
    assert blocks(lambda model: nn.Sequential) == ["", "layers.0"]
    assert blocks(lambda model: [model.first, model.layers[1]]) == ["", "first", "layers.1.0"]
    assert len(blocks(lambda model: {nn.Sequential, nn.Linear})) == 5
    assert blocks(lambda model: []) == [""]
    with pytest.raises(ValueError, match=r"differ in the shape of bias.*\(2,\).*\(3,\)"):
        tfoo.make_fsdp(nn.Linear(2, 2 + tfoo.get_rank()))


@pytest.mark.parametrize(
    ("module", "options", "text"),
    [
        (Stack, {}, "takes a torch.nn.Module"),
        (Stack(), {"blocks": nn.Conv1d}, "the Stack holds no Conv1d"),
        (Stack(), {"blocks": "layers"}, "blocks must be"),
        (Stack(), {"mp_polcy": None}, "no option 'mp_polcy'"),
        (nn.LazyLinear(2), {}, "weight has no shape yet"),
        (nn.ParameterList([torch.ones(())]), {}, r"a scalar. Give it the shape \(1,\)"),
    ],
)
def test_bad_input_is_refused_in_a_world_of_one_too(module, options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        tfoo.make_fsdp(module, **options)


def test_fully_shard_in_a_world_of_one_points_to_make_fsdp():
    from torch.distributed.fsdp import fully_shard

    with pytest.raises(ValueError, match=r"force=True.*make_fsdp"):
        tfoo.parallelize(1)(fully_shard)(nn.Linear(2, 2))


@tfoo.parallelize(2)
def test_an_unused_loss_weight_is_an_error():
    model = tfoo.make_fsdp(net())

    def train_without_weights():
        for batch in tfoo.make_loader(DATA, 5):
            loss_of(model, batch).backward()

    with pytest.raises(RuntimeError, match="loss_weight"):
        train_without_weights()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("way", ["make_fsdp", "to_empty", "none"])
def test_a_module_on_the_meta_device_is_filled_or_names_what_is_not(ranks, way):
    @tfoo.parallelize(ranks)
    def load(expected):
        device = tfoo.current_device()
        with torch.device("meta"):
            model = net().eval()
        if way != "none":
            tfoo.make_fsdp(model)
            with pytest.raises(RuntimeError, match=r"nothing has filled.*0\.weight"):
                model(DATA.to(device))
        if way == "to_empty":
            model.to_empty(device=device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        tfoo.load_checkpoint("c.pt", {"model": model})
        with pytest.raises(RuntimeError, match=r"meta device: scale\. "):
            model(DATA.to(device))
        model.scale = torch.ones((), device=device)
        output = model(DATA.to(device))
        torch.testing.assert_close(output.cpu(), expected)
        output.sum().backward()
        optimizer.step()
        assert not torch.allclose(model(DATA.to(device)).cpu(), expected)

    saved = net().eval()
    tfoo.save_checkpoint("c.pt", {"model": saved})
    load(saved(DATA).detach())


@pytest.mark.parametrize("shard", [tfoo.make_fsdp, lambda model: model])
def test_a_module_that_the_caller_has_on_the_meta_device_is_loaded_in_the_ranks(shard):
    @tfoo.parallelize(2)
    def predict(model):
        tfoo.load_checkpoint("c.pt", {"model": shard(model)})
        return model(torch.ones(2, device=tfoo.current_device())).detach()

    saved, model = nn.Linear(2, 2), nn.Linear(2, 2, device="meta")
    tfoo.save_checkpoint("c.pt", {"model": saved})
    torch.testing.assert_close(predict(model), saved(torch.ones(2)))
    if shard is tfoo.make_fsdp:  # no single process is to hold it
        with pytest.raises(ValueError, match=r"\['weight'\] is on the meta device"):
            tfoo.save_checkpoint("c.pt", {"model": model})
    else:
        torch.testing.assert_close(model.state_dict(), saved.state_dict())


@pytest.mark.gpu(2)
@pytest.mark.parametrize("pin_memory", [True, False])
def test_a_model_that_is_offloaded_to_the_cpu_saves_and_loads_under_nccl(pin_memory):
    from torch.distributed.fsdp import CPUOffloadPolicy

    policy = CPUOffloadPolicy(pin_memory)
    for epochs in (1, 2):
        tfoo.parallelize(2)(train)(net, loss_of, "offloaded.pt", epochs, offload_policy=policy)
    tfoo.parallelize(2)(train)(net, loss_of, "plain.pt", 2)
    torch.testing.assert_close(weights("offloaded.pt"), weights("plain.pt"))

    @tfoo.parallelize(2)
    def load_into_meta():
        model = tfoo.make_fsdp(nn.Linear(2, 2, device="meta"), offload_policy=policy)
        tfoo.load_checkpoint("c.pt", {"model": model})
        return model.weight.device.type, model(torch.ones(2, device=tfoo.current_device())).detach()

    saved = nn.Linear(2, 2)
    tfoo.save_checkpoint("c.pt", {"model": saved})
    device, output = load_into_meta()
    assert (device, torch.allclose(output, saved(torch.ones(2)))) == ("cpu", True)


@pytest.mark.gpu(2)
def test_a_model_that_does_not_fit_one_gpu_is_trained_saved_and_loaded_on_two():
    """The model has 160 MB, of which a quarter is trained, and each rank may take 150 MB."""

    @tfoo.parallelize(2)
    def train_more(on_meta):
        device = tfoo.current_device()
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(150e6 / total, device)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(160_000_000, dtype=torch.uint8, device=device)
        with torch.device("meta" if on_meta or tfoo.get_rank() else "cpu"):
            model = nn.Sequential(*(nn.Linear(500, 500) for _ in range(160)))
        model[:120].requires_grad_(False)
        tfoo.make_fsdp(model)
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=1)}
        tfoo.load_checkpoint("c.pt", state)
        model(torch.ones(500, device=device)).sum().backward()
        state["optimizer"].step()
        tfoo.save_checkpoint("c.pt", state)

    train_more(on_meta=False)
    before = weights("c.pt")["159.bias"]
    train_more(on_meta=True)
    torch.testing.assert_close(weights("c.pt")["159.bias"], before - 1)


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(12))


@pytest.mark.parametrize("data", [range(12), Counting()], ids=["indexed", "stream"])
def test_torchs_distributed_checkpoint_takes_our_loader(data):
    import torch.distributed.checkpoint as dcp

    def save():
        loader = tfoo.make_loader(data, 4)
        for _ in loader:
            dcp.save({"loader": loader}, checkpoint_id="folder")
            break

    def load():
        loader = tfoo.make_loader(data, 4)
        dcp.load({"loader": loader}, checkpoint_id="folder")
        return [item for batch in loader for item in loader.gather(batch).tolist()]

    tfoo.parallelize(2)(save)()
    assert tfoo.parallelize(3)(load)() == list(range(4, 12))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(1, 1), nn.Linear(1, 1)

    def forward(self, x):
        return self.first(x) if x.item() > 0 else self.second(x)


@tfoo.parallelize(2)
def test_parameters_stay_the_same_objects_after_an_evaluation_and_keep_their_attributes():
    model = Experts()
    model.first.bias.no_decay = True
    before = list(map(id, tfoo.make_fsdp(model).parameters()))
    with torch.no_grad():
        model(torch.ones(1, device=tfoo.current_device()))
    assert list(map(id, model.parameters())) == before
    assert model.first.bias.no_decay
    with pytest.raises(TypeError, match="broadcast can't take a sharded tensor"):
        tfoo.broadcast(model.state_dict())


@tfoo.parallelize(2)
def test_ranks_may_use_different_weights():
    model = tfoo.make_fsdp(Experts())
    model(torch.tensor([4.0, -2.0][tfoo.get_rank()], device=tfoo.current_device())[None]).backward()
    found = [each.weight.grad.full_tensor().item() for each in (model.first, model.second)]
    assert found == [2, -1]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(2, 2) for _ in range(2))
        self.first, self.last, self.of_rank_one, self.never = (nn.Linear(2, 2) for _ in range(4))

    def forward(self, x, names):
        hidden = self.blocks[0](x)  # once, since every call of a block is a collective
        return sum(getattr(self, name)(hidden).square().sum() for name in names)


@tfoo.parallelize(2)
def test_a_weight_that_no_rank_has_used_gets_no_gradient():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    def used_by(rank):
        return ["first"], ["last", "of_rank_one"][: rank + 1]

    x = torch.ones(2, device=tfoo.current_device())
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 0.05)):
        torch.manual_seed(0)
        plain = Branches().to(x.device)
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        model = tfoo.make_fsdp(copy.deepcopy(plain), mp_policy=policy)
        for index, names in enumerate(used_by(tfoo.get_rank())):
            with tfoo.no_sync(model, index == 0):
                model(x, names).backward()
        model(x, ["last"]).backward()  # which must leave the earlier gradients
        (sum(plain(x, names) for names in (*used_by(0), *used_by(1))) / 2).backward()
        plain(x, ["last"]).backward()
        found = {
            k: p.grad if p.grad is None else p.grad.full_tensor()
            for k, p in model.named_parameters()
        }
        expected = {name: each.grad for name, each in plain.named_parameters()}
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@tfoo.parallelize(2)
def test_what_sharding_would_lose_is_refused():
    one, other, hooked = nn.Linear(1, 1), nn.Linear(1, 1), nn.Linear(1, 1)
    other.weight = one.weight
    hooked.bias.register_hook(torch.zeros_like)
    tfoo.make_fsdp(one)
    with pytest.raises(ValueError, match="weight is tied to"):
        tfoo.make_fsdp(other)
    with pytest.raises(ValueError, match="bias has a hook"):
        tfoo.make_fsdp(hooked)
    with pytest.raises(ValueError, match="0 has a max_norm"):
        tfoo.make_fsdp(nn.Sequential(nn.Embedding(2, 2, max_norm=1)))


@tfoo.parallelize(2)
def test_an_optimizer_gives_the_plain_weights_or_is_refused():
    def stepped(model, name):
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.1)

        def closure():
            optimizer.zero_grad()
            loss = model(DATA.to(tfoo.current_device())).square().mean()
            loss.backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)
        return model.weight

    torch.manual_seed(0)
    model = nn.Linear(4, 6).double().to(tfoo.current_device())
    adams = "Adam", "AdamW", "Adamax", "NAdam", "RAdam"
    for name in ("SGD", "ASGD", "Adagrad", "Adadelta", "RMSprop", *adams):
        found = stepped(tfoo.make_fsdp(copy.deepcopy(model)), name).full_tensor()
        assert torch.allclose(found, stepped(copy.deepcopy(model), name), rtol=0, atol=1e-9), name
    for name in ("Adafactor", "LBFGS", "Rprop"):
        with pytest.raises(TypeError, match=f"{name} needs whole weights"):
            stepped(tfoo.make_fsdp(copy.deepcopy(model)), name)
        assert not stepped(copy.deepcopy(model), name).equal(model.weight)


def test_ctrl_c_in_a_forward_pass_leaves_the_parameters_as_they_were():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    class Interrupted(nn.Linear):
        def forward(self, x):
            raise KeyboardInterrupt

    model = Interrupted(1, 1)
    tfoo.make_fsdp(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    with pytest.raises(KeyboardInterrupt):
        model(torch.ones(1))
    assert (type(model.weight), model.weight.dtype) == (nn.Parameter, torch.float32)
