"""Training and evaluation as a GPU runs them.

Without a GPU, a recording of the step's ops stands in for the CUDA graph. Like a graph it replays on the
same memory with the same Python numbers, and it refuses whatever would end a capture.
"""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import hypermix_fast as hm
from hypermix_fast.training import objective as objective_module
from hypermix_fast.training.base_data import BaseData
from hypermix_fast.training.distillation import DistillationObjective
from hypermix_fast.training.meta import MetaObjective
from hypermix_fast.training.presets import FIRST_BEST, PAPER, PRESETS
from hypermix_fast.training.processes import World
from hypermix_fast.training.rotation import RotationObjective
from hypermix_fast.training.settings import TrainSettings
from hypermix_fast.training.step import Stepper
from tests import tiny
from tests.ops.cases import needs_gpu

STEPS = 7
EPISODIC = {"n_way": 3, "n_shot": 2, "n_query": 2, "episodes_per_step": 2, "steps": 2 * STEPS}
SETTINGS = {
    "paper pretraining": replace(PAPER, batch_size=4, epochs=0.25, learning_rate=0.01),
    "best pretraining": replace(FIRST_BEST, batch_size=8, epochs=1),
    "mixed pretraining": replace(PAPER, batch_size=4, epochs=0.25, learning_rate=0.01, mixup=0.5, cutout=0.5),
    "distillation": replace(PRESETS["record"].small.student, batch_size=8, epochs=1),
    "default head": TrainSettings(**EPISODIC),
    "paper head": TrainSettings("mlp", "hypermix+oe+oec", optimizer="sgd", mix_space="input", **EPISODIC),
    "fine-tuning": TrainSettings("protonet", mix_space="input", finetune=True, **EPISODIC),
}
every_objective = pytest.mark.parametrize("name", SETTINGS)


def build(name, device, precision="fp32"):
    settings, data = replace(SETTINGS[name], precision=precision), tiny.splits()
    if isinstance(settings, TrainSettings):
        model = tiny.model(settings.head).to(device)
        return MetaObjective(model, BaseData(model.backbone, data["train"], data["val"]), settings)
    model = tiny.model("cosine").to(device)
    if name == "distillation":
        teachers = [tiny.backbone(), tiny.backbone(mean=(0.5,) * 3).with_options(image_size=24)]
        return DistillationObjective(model, teachers, data["train"], data["val"], settings)
    objective = tiny.seeded(lambda: RotationObjective(model, data["train"], data["val"], settings))
    if settings.small_share:
        objective.phase = lambda step: int(step < 5)  # two captures, with images of two sizes
    return objective


def trained(objective, device, graph):
    objective.capturable = graph
    steps = STEPS + 4 * objective.phase(0)
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        stepper = Stepper(objective, World(device), seed=0)
        losses = torch.stack([stepper(step) for step in range(steps)])
    assert (stepper.graph is not None) == graph
    return {"losses": losses, **objective.state_dict()}


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.fresh = [], True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        assert not waits, f"{op} waits for the device"
        assert "lift_fresh" not in op.name(), "a tensor is made on the host"
        result = op(*args, **(kwargs or {}))
        if not op.is_view and op.namespace == "aten":
            # Aliases, as a later in-place op may change a tensor's shape.
            self.calls.append((op, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))))
        return result

    def replay(self):
        if self.fresh:  # Unlike a capture, the recording has already run once.
            self.fresh = False
            return
        for op, args, kwargs, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(op(*args, **(kwargs or {}))), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)


@contextmanager
def pretend_gpu():
    """The GPU's branches on CPU tensors."""
    cuda = {
        "CUDAGraph": Recording,
        "graph": lambda graph, **options: graph,
        "Stream": mock.Mock,
        "stream": nullcontext,
        "current_stream": mock.Mock,
    }
    with (
        mock.patch.multiple(torch.cuda, manual_seed=mock.DEFAULT, **cuda),
        mock.patch.multiple(torch.Tensor, is_cpu=False, pin_memory=torch.Tensor.clone),
        mock.patch.object(Stepper, "on_gpu", True),
    ):
        yield


@every_objective
def test_a_recorded_step_replays_like_eager_steps(name):
    cpu = torch.device("cpu")
    with pretend_gpu():
        eager, replayed = (trained(build(name, cpu), cpu, graph) for graph in (False, True))
    torch.testing.assert_close(replayed, eager)


@pytest.mark.parametrize(
    "spoil",
    [lambda loss: loss * loss.item(), lambda loss: loss * torch.tensor(2.0), lambda x: x[x > 0].sum()],
)
def test_the_recording_refuses_what_a_capture_would(spoil):
    loss = torch.ones(())
    with pytest.raises(AssertionError), Recording():
        spoil(loss)


def test_a_whole_number_learning_rate_stays_a_float():
    cpu = torch.device("cpu")
    objective = build("default head", cpu)
    objective.optimizers = lambda: [torch.optim.SGD(objective.parameters(), 1)]
    with pretend_gpu():
        stepper = Stepper(objective, World(cpu), seed=0)
        stepper(STEPS)
    assert stepper.optimizers[0].param_groups[0]["lr"] == 0.5


def test_muon_gives_the_same_steps_on_several_streams():
    cpu = torch.device("cpu")
    expected = trained(build("best pretraining", cpu), cpu, False)
    with (
        mock.patch.object(torch.nn.Parameter, "is_cuda", property(lambda weight: weight.ndim == 4)),
        mock.patch.multiple(torch.cuda, Stream=mock.Mock, stream=nullcontext, current_stream=mock.Mock),
    ):
        found = trained(build("best pretraining", cpu), cpu, False)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_backbone_compiles_as_one_graph():
    backbone, x = tiny.backbone().train(), torch.randn(2, 3, tiny.SIZE, tiny.SIZE)
    torch.compiler.reset()
    compiled = torch.compile(backbone.features, fullgraph=True, dynamic=False, backend="eager")
    torch.testing.assert_close(compiled(x), backbone.features(x))


def test_the_teachers_compile_as_one_graph():
    x = torch.randn(2, 3, tiny.SIZE, tiny.SIZE)
    objective = build("distillation", torch.device("cpu"))
    torch.compiler.reset()
    compiled = torch.compile(objective.targets, fullgraph=True, dynamic=False, backend="eager")
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), objective.targets(x))


@pytest.fixture
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@needs_gpu
@every_objective
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_cuda_graph_trains_like_eager_steps(name, precision, device, exact_convolutions):
    eager, replayed = (trained(build(name, device, precision), device, graph) for graph in (False, True))
    torch.testing.assert_close(replayed, eager, rtol=1e-4, atol=1e-5)


@needs_gpu
@every_objective
def test_the_gpu_has_the_cpus_losses(name, device, exact_convolutions):
    cpu = torch.device("cpu")
    expected = trained(build(name, cpu), cpu, False)["losses"]
    found = trained(build(name, device), device, True)["losses"]
    torch.testing.assert_close(found.cpu(), expected, rtol=0.02, atol=0)


@needs_gpu
def test_a_compiled_backbone_trains_inside_the_graph(device, exact_convolutions, monkeypatch):
    expected = trained(build("paper pretraining", device), device, False)["losses"]
    monkeypatch.setattr(objective_module, "_COMPILE_FROM_IMAGES", 0)
    torch.compiler.reset()
    found = trained(build("paper pretraining", device), device, True)["losses"]
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0)


@needs_gpu
@every_objective
def test_replayed_steps_never_wait_for_the_gpu(name, device):
    stepper = Stepper(build(name, device), World(device), seed=0)
    for step in range(5, 9):
        stepper(step)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [stepper(step) for step in (9, 10)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()


@needs_gpu
@pytest.mark.parametrize("detector", [None, "entropy", "pnml", "dm", "odin"])
def test_the_gpu_has_the_cpus_meta_test(detector, exact_convolutions):
    cpu, gpu = (
        hm.evaluate(tiny.model(), tiny.splits(), episodes=20, detector=detector, device=name)
        for name in ("cpu", "cuda")
    )
    assert gpu.engine == "torch cuda"
    assert (gpu.accuracy.mean, gpu.auroc.mean) == pytest.approx((cpu.accuracy.mean, cpu.auroc.mean), abs=1)


@needs_gpu
def test_both_commands_train_and_save_on_the_gpu(tmp_path):
    sizes = {"widths": (4, 8, 8, 12), "epochs": 2, "batch_size": 16}
    backbone = hm.pretrain(tiny.splits(), device="cuda", save_every=5, out=tmp_path / "first", **sizes)
    model = hm.train(tiny.splits(), backbone, tmp_path / "second", device="cuda", steps=30)
    tiny.assert_same_weights(hm.load(tmp_path / "second"), model.cpu())
