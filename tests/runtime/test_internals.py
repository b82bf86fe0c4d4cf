"""What we rely on in the private parts of PyTorch and Ray, and that they stay in their places."""

import ast
import inspect
import pickle
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import basinscope
from basinscope.graph.structure import record
from basinscope.jobs import ray_parcels
from basinscope.runtime import torch_internals as internals
from basinscope.runtime.switches import twice_differentiable_kernels

SOURCE = Path(basinscope.__file__).parent
PLACES = {"runtime/torch_internals.py", "runtime/trainer_internals.py", "jobs/ray_clusters.py"}
# Named tuples have these in public; the underscore only keeps them apart from the fields.
PUBLIC = {"_fields", "_asdict", "_replace", "_make"}
PUBLIC |= {"_current_frames"}  # Python documents it.


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def own_names(nodes):
    """What the library defines itself: functions, classes, variables and attributes of `self`."""
    for node in nodes:
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                yield name


def foreign_privates(nodes, own):
    for node in nodes:
        match node:
            case ast.Attribute(_, name) if is_private(name) and name not in own | PUBLIC:
                yield name
            case ast.Constant(str(text)) if text.rstrip(".") == internals.COMPILED_CHILD:
                yield text
            case ast.Import(names) | ast.ImportFrom(_, names):
                paths = [f"{getattr(node, 'module', '')}.{each.name}" for each in names]
                for path in paths:
                    if not path.startswith("basinscope") and any(map(is_private, path.split("."))):
                        yield path


def test_private_parts_of_other_libraries_are_used_only_in_their_places():
    files = {
        name: list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        for path in SOURCE.rglob("*.py")
        if (name := path.relative_to(SOURCE).as_posix()) not in PLACES
    }
    own = {name for nodes in files.values() for name in own_names(nodes)}
    found = [(file, use) for file, nodes in files.items() for use in foreign_privates(nodes, own)]
    assert not found, f"Move these to {PLACES}: {found}"


@pytest.mark.parametrize(
    "code",
    ["x._version", "from torch.utils._pytree import a", "import ray._private", "'_orig_mod.'"],
)
def test_the_search_finds_each_kind_of_use(code):
    assert list(foreign_privates(ast.walk(ast.parse(code)), set()))


def test_arithmetic_on_lists():
    values, twos = [torch.zeros(1)], [torch.full((1,), 2.0)]
    internals.copy_each(values, twos)
    internals.add_each(values, twos, alpha=3)
    internals.divide_each(values, 2)
    internals.lerp_each(values, twos, 0.25)
    assert values[0].item() == 3.5
    assert internals.norm_each([torch.full((4,), 6e4).half()], 2, dtype=torch.float32)[0] == 12e4


def test_what_a_tensor_tells_of_itself():
    base = torch.zeros(4)
    view, before = base[:2], internals.version_of(base)
    view.add_(1)
    assert internals.version_of(base) == before + 1
    assert internals.base_of(view) is base and internals.base_of(base) is None
    assert internals.is_zero_tensor(torch._efficientzerotensor(2))
    assert not internals.is_zero_tensor(base)


def test_what_a_module_tells_of_itself():
    kinds = nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm
    assert all(issubclass(kind, internals.BatchNorm) for kind in kinds)
    assert not issubclass(nn.InstanceNorm2d, internals.BatchNorm)
    layer, other = nn.BatchNorm1d(2), torch.ones(2)
    internals.buffers_of(layer)["running_mean"] = other
    assert layer.running_mean is other


def test_the_names_that_a_module_stores_under():
    class Extra(nn.Linear):
        def get_extra_state(self):
            return 1

    layer = Extra(2, 2)
    assert internals.parameters_of(layer)["weight"] is layer.weight
    assert layer.state_dict()[internals.EXTRA_STATE] == 1
    norms = nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm
    for norm, endings in zip(norms, internals.SPECTRAL_NORM_ENDINGS, strict=True):
        names = norm(nn.Linear(2, 2, bias=False)).state_dict()
        assert all(name.endswith(end) for name, end in zip(names, endings, strict=True))


def test_the_fused_recurrent_cells_take_their_arguments_in_this_order():
    for name in internals.FUSED_RECURRENT_CELLS:
        slots = internals.schema_of(getattr(torch.ops.aten, name).default).arguments
        assert [slot.name.split("_")[-1] for slot in slots][::3] == ["gates", "bias"]
        assert len(slots) == 5


def test_a_compiled_module_keeps_the_original_as_a_child():
    layer = nn.Linear(2, 2)
    compiled = torch.compile(layer, backend="eager")
    assert compiled.get_submodule(internals.COMPILED_CHILD) is layer
    assert list(map(internals.plain_name, compiled.state_dict())) == ["weight", "bias"]
    assert internals.compiler_is_loaded()


def test_recording_a_compiled_model_compiles_nothing():
    from torch._dynamo.utils import counters

    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.ones(1, 2)
    compiled, before = torch.compile(model, backend="eager"), counters["frames"]["total"]
    assert [node.op for node in record(model, lambda: compiled(x), x).nodes][-2:] == [
        "addmm",
        "tanh",
    ]
    assert counters["frames"]["total"] == before


def test_a_global_hook_sees_every_module(monkeypatch):
    seen, layer = [], nn.ReLU()
    monkeypatch.setitem(internals.global_forward_pre_hooks, -1, lambda m, _: seen.append(m))
    layer(torch.ones(1))
    assert seen == [layer]


def test_a_loader_iterates_through_one_base_class_that_knows_its_data():
    dataset = [torch.zeros(1)]
    iterator = iter(torch.utils.data.DataLoader(dataset))
    assert type(iterator).__next__ is internals.LoaderIterator.__next__
    assert internals.dataset_of(iterator) is dataset


def test_nested_containers():
    tree = {"a": [1, 2.0], "b": (3,)}
    assert internals.tree_leaves(tree) == [1, 2.0, 3]
    assert internals.tree_unflatten(*internals.tree_flatten(tree)) == tree
    assert internals.tree_map_only(int, str, tree) == {"a": ["1", 2.0], "b": ("3",)}


def test_a_dispatch_mode_sees_operations_and_their_schemas():
    seen, x = [], torch.ones(2)

    class Mode(internals.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(internals.schema_of(func))
            return func(*args, **(kwargs or {}))

    with Mode():
        x.add_(x)
    [schema] = seen
    assert [slot.name for slot in schema.arguments] == ["self", "other", "alpha"]
    assert schema.is_mutable and schema.overload_name == "Tensor"
    assert not hasattr(Mode.__torch_dispatch__, "__wrapped__")  # That wrapper imports the compiler.


@pytest.mark.skipif(not hasattr(torch.distributed.Store, "list_keys"), reason="needs a newer torch")
def test_the_store_of_a_process_group():
    dist.init_process_group("gloo", store=(store := dist.HashStore()), rank=0, world_size=1)
    try:
        assert internals.default_store().compare_set("verdict", "", "met") == b"met"
        assert any("verdict" in key for key in store.list_keys())
    finally:
        dist.destroy_process_group()


def test_a_wrapper_has_every_table_of_hooks_that_an_optimizer_has():
    base = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1)
    wrapper = basinscope.optim.RungeKutta(base)
    tables = [name for name in vars(base) if name.endswith("_hooks")]
    assert len(tables) == 6
    for name in tables:
        assert (getattr(wrapper, name) is getattr(base, name)) == ("state_dict" in name)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("owner", ["checkpoint", "weight norm", "old weight norm", "hardsigmoid"])
def test_pytorch_calls_each_stand_in(owner):
    x, layer = torch.ones(1, 2, requires_grad=True), nn.Linear(2, 2)
    run, fused = {
        "checkpoint": (lambda: checkpoint(torch.sin, x, use_reentrant=True), "Checkpoint"),
        "weight norm": (
            lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)).weight,
            "WeightNorm",
        ),
        "old weight norm": (lambda: nn.utils.weight_norm(nn.Linear(2, 2)).weight, "WeightNorm"),
        "hardsigmoid": (lambda: nn.Hardsigmoid()(layer(x)), "Hardsigmoid"),
    }[owner]
    assert fused in run().grad_fn.name()
    with twice_differentiable_kernels():
        assert fused not in run().grad_fn.name()


def test_the_private_parts_of_ray():
    ray = pytest.importorskip("ray")
    from ray._private import ray_constants, services
    from ray._private.authentication import authentication_token_setup

    assert "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" in inspect.getsource(ray_constants)
    assert isinstance(ray_constants.ENABLE_RAY_CLUSTER, bool)
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services)
    assert '"_temp_dir"' in inspect.getsource(ray.init)
    inspect.signature(authentication_token_setup.ensure_token_if_auth_enabled).bind()


def test_a_module_that_cannot_go_by_value_goes_by_name_and_says_so(monkeypatch, caplog):
    pytest.importorskip("ray")
    module = ModuleType("locked")
    exec("import threading\nlock = threading.Lock()\ndef f(): return lock", vars(module))
    monkeypatch.setitem(sys.modules, "locked", module)
    monkeypatch.setattr(ray_parcels, "_users_modules", lambda: [module])
    caplog.set_level("INFO", "basinscope")
    assert pickle.loads(ray_parcels.packed(module.f).pickled) is module.f
    assert "Gave up sending the user's modules by value: TypeError" in caplog.text
