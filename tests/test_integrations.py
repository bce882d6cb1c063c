"""Other libraries inside a decorated function are really distributed, with no extra code."""

import copy
import os
import re
import sys

import parity
import pytest
import torch
from support import ROOT, run, script, write
from torch import nn

import torchfoo as tfoo

pytestmark = [pytest.mark.integration, pytest.mark.leaves_files]


class Recorder(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, x):
        self.seen += x.flatten().tolist()
        return {"loss": super().forward(x).square().mean()}


DATA = [{"x": torch.tensor([float(n)])} for n in range(16)]


def with_trainer(model):
    from transformers import Trainer, TrainingArguments

    options = {"per_device_train_batch_size": 2, "num_train_epochs": 1, "learning_rate": 0.1}
    Trainer(
        model, TrainingArguments("out", report_to="none", **options), train_dataset=DATA
    ).train()


def with_accelerate(model):
    from accelerate import Accelerator

    accelerator, optimizer = Accelerator(), torch.optim.Adam(model.parameters())
    loader = torch.utils.data.DataLoader(DATA, 2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()


def with_fabric(model):
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu", devices=tfoo.get_world_size(), strategy="ddp")
    fabric.launch()
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
    for batch in fabric.setup_dataloaders(torch.utils.data.DataLoader(DATA, 2)):
        fabric.backward(model(**batch)["loss"])
        optimizer.step()


LIBRARIES = {"transformers": with_trainer, "accelerate": with_accelerate, "lightning": with_fabric}


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.warm
def test_ranks_see_different_batches_and_end_with_the_same_weights(library, start_method):
    def work(model):
        LIBRARIES[library](model)
        return model

    model = Recorder()
    start = model.weight.detach().clone()
    preload = library if start_method == "forkserver" else ()
    first, second = tfoo.launch(work, (model,), world_size=2, preload=preload)
    assert first is model
    assert (len(first.seen), sorted(first.seen + second.seen)) == (8, list(range(16)))
    assert torch.equal(first.weight, second.weight)
    assert not torch.equal(first.weight, start)


def test_fsdp2_with_distributed_checkpoints():
    def step(model, batch):
        model(batch).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    @tfoo.parallelize(2)
    def train(model, blank, data):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.fsdp import fully_shard

        step(fully_shard(model), data[tfoo.get_rank() :: 2])
        dcp.save(model.state_dict(), checkpoint_id="shards")
        dcp.load(state := fully_shard(blank).state_dict(), checkpoint_id="shards")
        return {name: shard.full_tensor() for name, shard in state.items()}

    model, data = nn.Linear(512, 512), torch.randn(8, 512)
    plain = copy.deepcopy(model)
    trained = train(model, nn.Linear(512, 512), data)
    step(plain, data)
    torch.testing.assert_close(trained, dict(plain.state_dict()))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("order", [1, -1], ids=["hydra outside", "hydra inside"])
def test_a_hydra_app(order, tmp_path):
    write("lr: 0.1\nname: run-${lr}", "conf/config.yaml", prelude="")
    decorators = ['@hydra.main("conf", "config", version_base=None)', "@tfoo.parallelize(2)"]
    source = """
        import hydra, logging

        {}
        {}
        def main(cfg):
            logging.getLogger("app").info("%s sums to %s", cfg.name, tfoo.all_reduce(cfg.lr, "sum"))

        main()
    """
    done = script(source.format(*decorators[::order]), "lr=2", "hydra.run.dir=outputs")
    assert done.stdout.count("run-2 sums to 4") == 2
    assert (tmp_path / "outputs/script.log").read_text().count("run-2 sums to 4") == 2


def test_the_trainer_example():
    assert run(sys.executable, ROOT / "examples/trainer.py").stdout.endswith("comes 13\n")


@pytest.mark.parametrize("program", parity.programs("payload/mirror/library_programs.txt"))
def test_a_library_that_the_script_configured(program):
    parity.check(program)


def test_hydras_paths_and_resolvers_outside_the_decorated_function():
    write("out: ${hydra:runtime.output_dir}", "conf/config.yaml", prelude="")
    source = """
        import hydra
        from hydra.core.hydra_config import HydraConfig

        def look(cfg):
            return hydra.utils.to_absolute_path("data"), cfg.out, HydraConfig.get().job.name

        @hydra.main("conf", "config", version_base="1.3")
        def main(cfg):
            print(tfoo.launch(look, (cfg,), world_size=2)[1])
            print(look(cfg))

        main()
    """
    there, here = script(source, "hydra.job.chdir=true").stdout.splitlines()
    assert there == here


def test_logurus_sinks_levels_and_bound_values():
    from loguru import logger

    def work():
        bound.debug("too quiet")
        bound.log("EPOCH", "loss {}", 0.5)
        try:
            raise KeyError("inner")
        except KeyError:
            logger.exception("failed")

    lines, bound = [], logger.bind(run="a")
    logger.level("EPOCH", 25)
    sink = logger.add(lines.append, level="INFO", format="{level} {function} {extra} {message}")
    tfoo.launch(work, world_size=2)
    logger.remove(sink)
    expected = [f"EPOCH work {{'rank': {rank}, 'run': 'a'}} loss 0.5\n" for rank in (0, 1)]
    assert sorted(lines)[:2] == expected
    assert ["KeyError: 'inner'" in line for line in sorted(lines)[2:]] == [True, True]


def test_training_arguments_made_in_the_caller():
    from transformers import TrainingArguments

    args = TrainingArguments("out", use_cpu=True, report_to=[])
    places = tfoo.launch(lambda: (args.process_index, args.world_size), world_size=2)
    assert list(places) == [(0, 2), (1, 2)]


def test_a_call_from_a_joblib_worker():
    source = """
        import joblib

        @tfoo.parallelize(2)
        def trial(x):
            return tfoo.all_reduce(x, "sum")

        print(joblib.Parallel(n_jobs=2)([joblib.delayed(trial)(3)]))
    """
    assert script(source, env={"TORCHFOO_START_METHOD": "spawn"}).stdout == "[6]\n"


def test_an_optuna_trial_is_refused():
    import optuna

    with pytest.raises(TypeError, match=r"argument 'trial'.*Optuna trial.*tfoo\.on_caller"):
        tfoo.parallelize(2)(lambda trial: None)(optuna.create_study().ask())


@pytest.mark.parametrize(
    "source",
    [
        "import accelerate; made = accelerate.Accelerator(cpu=True)",
        "import lightning; made = lightning.Fabric(accelerator='cpu')",
        "import lightning; made = lightning.Trainer(accelerator='cpu', logger=False)",
        "from transformers import Trainer, TrainingArguments\n"
        "made = Trainer(torch.nn.Linear(1, 1), TrainingArguments('.'))",
    ],
    ids=["Accelerator", "Fabric", "Lightning", "transformers"],
)
def test_a_trainer_that_would_train_alone_is_refused(source):
    done = script(f"{source}\ntfoo.launch(lambda: made, world_size=2)", check=False)
    assert re.search("global 'made' .* make it inside the function", done.stderr), done.stderr


def test_a_fabric_from_the_caller_with_several_devices_trains_together():
    script("""
        import lightning
        fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")

        def work():
            fabric.launch()
            return fabric.all_gather(torch.tensor(fabric.global_rank)).tolist()

        assert list(tfoo.launch(work, world_size=2)) == [[0, 1]] * 2
    """)


def test_a_rank_finds_the_cache_of_the_callers_dataset_map():
    script("""
        import datasets

        datasets.Dataset.from_dict({"x": [1, 2]}).save_to_disk("data")
        OFFSET = 1

        def add(row):
            return {"y": row["x"] + OFFSET}

        def files():
            return datasets.load_from_disk("data").map(add).cache_files

        cached = files()
        assert list(tfoo.launch(files, world_size=2)) == [cached] * 2
    """)


def test_a_data_frame_is_shared_out_by_position():
    frame = pytest.importorskip("pandas").DataFrame({"a": range(5)}, index=[9, 7, 5, 3, 1])
    shares = tfoo.launch(lambda: tfoo.shard(frame)["a"].tolist(), world_size=2)
    assert list(shares) == [[0, 1, 2], [3, 4]]


@pytest.mark.leaves_files
def test_a_transformers_trainer_and_torchmetrics_work_in_an_item_of_a_map():
    def fold(number):
        import torchmetrics
        import transformers

        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1)
        rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
        arguments = transformers.TrainingArguments(
            f"fold{number}", num_train_epochs=1, per_device_train_batch_size=2, report_to=[]
        )
        model = transformers.GPT2LMHeadModel(config)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        (metric := torchmetrics.SumMetric().to(tfoo.current_device())).update(number)
        steps = trainer.train().global_step
        trainer.save_model()
        return steps, metric.compute().item(), model.device == tfoo.current_device()

    with tfoo.Ranks(2) as ranks:
        assert list(ranks.map(fold, range(3))) == [(4, number, True) for number in range(3)]
    assert all(os.path.exists(f"fold{number}/config.json") for number in range(3))
