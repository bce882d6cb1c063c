"""A program that only imports torchfoo runs as it does without it."""

import parity
import pytest
from support import script

HARMLESS = {
    "no code of the user's runs": '''
        module("lazy", """
            import collections, dataclasses, numpy
            RAN = []
            def note(*_): RAN.append(1); raise OSError
            names = "len iter eq hash getattr repr bool contains getitem reduce_ex array_finalize"
            hooks = {f"__{name}__": note for name in names.split()}
            hooks |= {"shape": property(note), "__class__": property(note)}
            hooks |= {"keys": note, "items": note}
            bases = object, dict, list, set, collections.OrderedDict, collections.deque, tuple
            made = [type("Lazy", (base,), hooks)() for base in bases]
            Meta = type("Meta", (type,), {"__eq__": note, "__hash__": note, "__getattr__": note})
            made.append(Meta("Unit", (), {})())
            made.append(torch.ones(2).as_subclass(type("T", (torch.Tensor,), hooks)))
            many = [made] * 30_000
        """)
        module("empty", "")
        class Spy(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, *_): raise OSError
        import lazy
        module("again", "from lazy import *\\nimport lazy\\nlazy.NEW = 1")
        with torch._subclasses.FakeTensorMode(), Spy():
            import empty, again
        assert lazy.RAN == []
    ''',
    "nothing is kept alive": '''
        module("zoo", """
            import functools, numpy
            net, rows, log = torch.nn.Linear(9, 9), numpy.zeros(3), open("log", "w")
            holders = [{net.bias: net.forward}, functools.partial(print, net), lambda net=net: 0]
            holders += [torch.no_grad()(net.forward), memoryview(rows), {net}]
            class Zoo: model = net
        """)
        import gc, weakref, zoo
        zoo.log.write("done")
        zoo.log = None
        assert open("log").read() == "done"
        torch.utils.swap_tensors(zoo.net.weight, nn.Parameter(torch.ones(1)))
        net = weakref.ref(zoo.net)
        del zoo.net, zoo.holders, zoo.Zoo
        gc.collect()
        assert net() is None
        vars(zoo).pop("rows").resize(10)
    ''',
    "no mapped file is read": '''
        import numpy
        numpy.zeros(1 << 20).tofile("rows")
        module("corpus", """
            import numpy
            rows = numpy.asarray(numpy.memmap("rows", "u1", "r"))
            more = [torch.from_file("rows", False, 1 << 20), numpy.memmap("rows", "u1", "c")[:9]]
            os.truncate("rows", 0)  # reading any of these is now a SIGBUS
        """)
        import corpus
    ''',
    "data is read once": """
        from torchfoo._payload.mirror import birthmarks
        module("clips", "import numpy\\nCLIPS, KNOWN = [numpy.ones(9) for _ in range(99)], {}")
        module("later", "import clips\\nfrom clips import *\\nFIRST = KNOWN['x'] = CLIPS[0]")
        import clips
        read = []
        monkeypatch.setattr(birthmarks, "_sample", lambda *args: read.append(args))
        import later
        assert read == []
    """,
}


@pytest.mark.parametrize("case", HARMLESS)
def test_the_import_hook_is_harmless(case):
    with parity.new_script() as run:
        run(HARMLESS[case])
        from torchfoo._payload.mirror.mirror import MIRROR

        assert all(each.is_marked for each in MIRROR.imports.values() if each.module_id)


@pytest.mark.gpu
def test_a_modules_gpu_tensor_is_not_read_at_import_and_is_sent_when_reached(module):
    source = """
        TABLE, done = torch.zeros(1 << 16, device="cuda"), torch.cuda.Event()
        torch.cuda._sleep(5 * 10**9)
        done.record()
    """
    module("tables", source)
    script("""
        import tables
        assert not tables.done.query()
        tables.TABLE.data[7] = 1
        assert tfoo.launch(lambda: tables.TABLE.sum().item(), world_size=1)[0] == 1
    """)
