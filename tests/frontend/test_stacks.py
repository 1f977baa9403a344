"""Trainer, Accelerate, Lightning and timm: each example against eager torch, and each trainer's traps."""

import copy
import tempfile
from contextlib import contextmanager
from importlib import import_module

import pytest
import torch
from support import (
    assert_same,
    changes_nothing,
    count_kernels,
    make_params,
    params_of,
    set_grads,
    snapshot,
    step_checked,
)
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, StepLR

import optim_compile as oc


@pytest.fixture
def accelerate():
    """Its settings are global to the process."""
    module = pytest.importorskip("accelerate")
    yield module
    module.state.AcceleratorState._reset_state(reset_partial_state=True)
    module.state.GradientState._reset_state()


@pytest.fixture
def transformers(accelerate):
    return pytest.importorskip("transformers")


@pytest.fixture
def lightning():
    return pytest.importorskip("lightning")


@pytest.fixture
def folder():
    """Unlike `tmp_path`, it does not keep checkpoints after the run."""
    with tempfile.TemporaryDirectory() as name:
        yield name


@contextmanager
def kernels(count):
    """A step takes one for the groups with weight decay and one for those without; a norm doubles that."""
    with count_kernels() as launches:
        yield
    assert launches.kernels == count


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


# The examples


@pytest.fixture
def tiny_gpt2(transformers, tmp_path):
    """A folder that stands in for the examples' pretrained model, with a token for each character."""
    vocabulary = {chr(code): code for code in range(128)}
    tokenizers = import_module("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    config = transformers.GPT2Config(
        vocab_size=128, n_positions=8, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.mark.parametrize(("example", "kernels_a_step"), [("finetune_trainer", 4), ("finetune_accelerate", 2)])
def test_fine_tuning_follows_eager_and_resumes_bit_for_bit(
    example, kernels_a_step, transformers, tiny_gpt2, folder, monkeypatch
):
    module, sizes = import_module(example), {"steps": 2, "batch": 1, "length": 8}
    for holder in (module, import_module("help_text")):
        monkeypatch.setattr(holder, "MODEL", tiny_gpt2)
    eager, eager_losses = module.train(folder, compiled=False, **sizes)
    unbroken, losses = module.train(folder, **sizes)
    assert len(losses) == 2 and losses == pytest.approx(eager_losses, rel=1e-4)
    start = transformers.AutoModelForCausalLM.from_pretrained(module.MODEL)
    for (name, ours), theirs, before in zip(
        unbroken.named_parameters(), eager.parameters(), start.parameters()
    ):
        # The keys' bias has no true gradient, so Adam turns its rounding errors into steps.
        share = 0.1 if name.endswith("c_attn.bias") else 2e-3
        assert torch.dist(ours, theirs) < share * torch.dist(theirs.cpu(), before), name
    del eager, start

    module.train(folder, stop_at=1, **sizes)
    with kernels(kernels_a_step):
        resumed, resumed_losses = module.train(folder, resume=True, **sizes)
    assert resumed_losses[-1] == losses[-1]
    assert all(map(torch.equal, resumed.parameters(), unbroken.parameters()))


def test_a_lightning_module_follows_eager_and_resumes_bit_for_bit(lightning, folder):
    train = import_module("train_lightning").train
    eager = train(folder, compiled=False, epochs=3, batches=4)
    with kernels(2 * 6):
        unbroken = train(folder, epochs=3, batches=4)
    torch.testing.assert_close(unbroken.state_dict(), eager.state_dict())

    train(folder, epochs=1, batches=4)
    with kernels(2 * 4):
        resumed = train(folder, epochs=3, batches=4, resume=True)
    assert_equal(snapshot(resumed.optimizers()), snapshot(unbroken.optimizers()))


def test_a_channels_last_resnet_follows_eager():
    pytest.importorskip("timm")
    train, sizes = import_module("train_timm").train, {"steps": 3, "batch": 4, "size": 48}
    eager, eager_losses = train(compiled=False, **sizes)
    with kernels(2 * 3):
        ours, losses = train(**sizes)
    assert losses == pytest.approx(eager_losses, rel=1e-4) and losses[-1] < losses[0]
    torch.testing.assert_close(ours.state_dict(), eager.state_dict())
    assert ours.conv1.weight.stride(1) == 1


# Wrappers


def prepare(accelerate, *things, scaled=False):
    accelerator = accelerate.Accelerator(cpu=True)
    if scaled:
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0)  # it makes one only for a GPU
    return accelerator.prepare(*things)


def step(optimizer, seed, overflow=False):
    """Steps with the same true gradients, whether or not the optimizer has a scaler."""
    params, scaler = params_of(optimizer), getattr(optimizer, "scaler", None)
    set_grads(params, seed)
    for param in params if scaler else ():
        param.grad = scaler.scale(param.grad)
    if overflow:
        params[0].grad[0, 0] = float("inf")
    optimizer.step()


@pytest.fixture(params=["accelerate", "accelerate with a scaler", "accelerate twice", "lightning", "fabric"])
def wrap(request):
    library = request.getfixturevalue("accelerate" if "accelerate" in request.param else "lightning")
    if request.param == "accelerate twice":
        return lambda optimizer: library.optimizer.AcceleratedOptimizer(prepare(library, optimizer))
    if "accelerate" in request.param:
        return lambda optimizer: prepare(library, optimizer, scaled="scaler" in request.param)
    if request.param == "fabric":
        return library.Fabric(accelerator="cpu", devices=1).setup_optimizers
    trainer = library.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.strategy.connect(library.LightningModule())
    trainer.lightning_module.trainer = trainer

    def wrap(optimizer):
        trainer.optimizers = [optimizer]
        return trainer.lightning_module.optimizers()

    return wrap


def adamw(params=None, **arguments):
    return torch.optim.AdamW(params or make_params(), lr=0.05, **arguments)


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("scheduled", [False, True])
def test_compiling_a_wrapper(wrap, scheduled, steps_before):
    inner, stock = adamw(), adamw()
    schedulers = [ExponentialLR(optimizer, 0.5) for optimizer in (inner, stock) if scheduled]
    wrapper = wrap(inner)
    for seed in range(3):
        if seed >= steps_before:  # the second time, it is compiled already
            assert oc.compile(wrapper, strict=True) is wrapper
        with kernels(int(seed >= steps_before)):
            step(wrapper, seed)
        step(stock, seed)
        for scheduler in schedulers:
            scheduler.step()
        assert_same(inner, stock)


def test_a_step_that_the_user_replaced_is_kept_behind_a_scaler(accelerate):
    inner, calls = adamw(), []
    inner.step = calls.append
    wrapper = prepare(accelerate, inner, scaled=True)
    step(wrapper, 0)
    with pytest.warns(oc.FallbackWarning, match="replaced `step`"):
        oc.compile(wrapper)
    step(wrapper, 1)
    assert len(calls) == 2


@pytest.mark.parametrize("has_stepped", [False, True])
def test_compiling_behind_the_back_of_a_scaled_wrapper(has_stepped, accelerate):
    inner = adamw()
    wrapper = prepare(accelerate, inner, scaled=True)
    if has_stepped:
        step(wrapper, 0)
    oc.compile(inner, max_grad_norm=1.0)
    for seed in (1, 2):
        step_checked(inner, "compiled", lambda seed=seed: step(wrapper, seed))
    assert inner.grad_norm > 0


@pytest.mark.parametrize("wrap", ["accelerate", "lightning", "fabric"], indirect=True)
def test_the_norm_and_the_skips_are_on_a_wrappers_optimizer(wrap):
    wrapper = wrap(oc.AdamW(make_params(), fused=True, skip_nonfinite=True))
    step(wrapper, 0, overflow=True)
    step(wrapper, 1)
    norm = nn.utils.get_total_norm([param.grad for param in params_of(wrapper)])
    torch.testing.assert_close(wrapper.optimizer.grad_norm, norm)
    assert wrapper.optimizer.skipped_steps == 1

    loaded = oc.AdamW(make_params(), skip_nonfinite=True)
    loaded.load_state_dict(wrapper.state_dict())
    assert loaded.skipped_steps == 1


@pytest.mark.parametrize("scheduler_of", [None, "inner", "wrapper"])
def test_explaining_a_wrapper(wrap, scheduler_of):
    inner = oc.compile(adamw())
    wrapper = wrap(inner)
    scheduler = scheduler_of and StepLR(inner if scheduler_of == "inner" else wrapper, 1)
    for optimizer in (wrapper, inner):
        step(wrapper, 0)
        with changes_nothing(inner):
            report = oc.explain(optimizer, scheduler=scheduler, steps=2)
        assert len(report.kernels) == 1 and not report.faults
    assert inner.param_groups[0]["lr"] == 0.05


def test_explaining_under_a_prepared_scheduler(accelerate):
    inner = adamw()
    wrapper, scheduler = prepare(accelerate, inner, StepLR(inner, 1))
    report = oc.explain(wrapper, scheduler=scheduler, steps=2)
    assert "under StepLR" in str(report) and not report.faults
    assert scheduler.scheduler.last_epoch == 0
    with pytest.raises(ValueError, match="scheduler of this optimizer"):
        oc.explain(adamw(), scheduler=scheduler)


def test_the_type_inside_a_wrapper_constructs_a_compiled_optimizer(wrap):
    inner = adamw()
    oc.compile(wrap(inner), max_grad_norm=0.5)
    fresh = type(inner)(make_params())
    set_grads(params_of(fresh), 0)
    assert step_checked(fresh, "compiled").kernels == 1  # Options belong to an instance.
    assert not hasattr(fresh, "grad_norm") and inner.grad_norm == 0 and not inner.state


# Accelerate


@pytest.mark.parametrize("compiled_first", [True, False])
def test_accelerate_sees_a_skipped_step_and_holds_the_scheduler(accelerate, compiled_first):
    inner, stock = adamw(), adamw()
    if compiled_first:
        oc.compile(inner)
    wrapper, scheduler = prepare(accelerate, inner, ExponentialLR(inner, 0.5), scaled=True)
    if not compiled_first:
        oc.compile(wrapper)
    stock_scheduler = ExponentialLR(stock, 0.5)
    for seed, overflow in enumerate([False, True, False]):
        with kernels(int(not overflow)):
            step(wrapper, seed, overflow)
        scheduler.step()
        assert wrapper.step_was_skipped == overflow
        if not overflow:
            step(stock, seed)
            stock_scheduler.step()
        assert scheduler.get_last_lr() == stock_scheduler.get_last_lr()
        assert_same(inner, stock)


def test_a_fused_optimizer_skips_unseen_by_accelerate_as_torchs_does(accelerate):
    both = oc.AdamW(make_params(), lr=0.05, fused=True), adamw(fused=True)
    for wrapper in (prepare(accelerate, optimizer, scaled=True) for optimizer in both):
        for seed, overflow in enumerate([False, True, False]):
            step(wrapper, seed, overflow)
            assert not wrapper.step_was_skipped
    assert_same(*both)


@pytest.mark.filterwarnings("error:the checkpoint holds")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_prepare_keeps_narrow_state_and_a_wide_average(accelerate, dtype):
    options = {"state_dtype": torch.bfloat16, "ema_decay": 0.99, "skip_nonfinite": True}
    ours, untouched = (oc.compile(adamw(make_params(dtype=dtype)), **options) for _ in range(2))
    for seed in range(3):
        step(prepare(accelerate, ours), seed, overflow=seed == 1)
        step(untouched, seed, overflow=seed == 1)
        assert_equal(snapshot(ours), snapshot(untouched))
    state = ours.state[params_of(ours)[0]]
    assert (state["exp_avg_sq"].dtype, state["param_ema"].dtype) == (torch.bfloat16, torch.float32)
    assert ours.skipped_steps == 1


@pytest.mark.parametrize(("dtype", "scaled"), [(torch.bfloat16, False), (torch.float32, True)])
def test_prepare_keeps_packed_state_and_a_groups_options(accelerate, dtype, scaled):
    def make():
        model = nn.ParameterList(make_params([(70, 70), (7,)], dtype))
        groups = [{"params": [model[0]], "state_dtype": torch.int8}, {"params": [model[1]], "ema_decay": 0.5}]
        return model, oc.compile(adamw(groups), master_weights=True)

    (model, ours), (other, untouched) = make(), make()
    for seed in range(3):
        step(wrapper := prepare(accelerate, ours, scaled=scaled), seed)
        step(untouched, seed)
    assert_equal(snapshot(ours), snapshot(untouched))
    assert_equal(oc.master_state_dict(wrapper, model), oc.master_state_dict(untouched, other))
    assert ours.state[model[0]]["exp_avg"].dtype is torch.int8


def test_options_outlive_a_stock_checkpoint(accelerate):
    stock = adamw()
    step(stock, 0)
    wrapper = prepare(accelerate, oc.compile(adamw(copy.deepcopy(params_of(stock))), max_grad_norm=0.5))
    wrapper.load_state_dict(copy.deepcopy(stock.state_dict()))
    with kernels(2):
        step(wrapper, 1)
    set_grads(params_of(stock), 1)
    nn.utils.clip_grad_norm_(params_of(stock), 0.5)
    stock.step()
    assert_same(wrapper, stock)


def test_lamb_takes_its_clip_from_the_option_and_not_from_timms_checkpoint():
    timm_optim = pytest.importorskip("timm.optim")
    saved = timm_optim.Lamb(make_params(), lr=0.05, max_grad_norm=3.0)
    step(saved, 0)
    ours = oc.Lamb(copy.deepcopy(params_of(saved)), fused=True, max_grad_norm=0.5)
    ours.load_state_dict(copy.deepcopy(saved.state_dict()))
    saved.defaults["max_grad_norm"] = saved.param_groups[0]["max_grad_norm"] = 0.5
    for optimizer in (ours, saved):
        step(optimizer, 1)
    assert_same(ours, saved)


# Lightning


def test_lightning_clips_for_a_compiled_optimizer_under_a_scaler(lightning):
    class Module(lightning.LightningModule):
        def __init__(self, build):
            super().__init__()
            self.build, self.weights = build, nn.ParameterList(make_params())

        def training_step(self, batch):
            return sum((weight * batch).square().sum() for weight in self.weights)

        def configure_optimizers(self):
            return self.build(self.weights)

    def fit(build):
        precision = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, gradient_clip_val=0.5, plugins=precision, barebones=True
        )
        trainer.fit(Module(build), torch.tensor([1.0, float("inf"), 3.0]))
        return trainer.optimizers[0]

    with kernels(2):
        ours = fit(lambda params: oc.compile(adamw(params)))
    assert_same(ours, fit(adamw))
    assert nn.utils.get_total_norm([param.grad for param in params_of(ours)]) == pytest.approx(0.5)
    with pytest.raises(RuntimeError, match="does not allow for gradient clipping"):
        fit(lambda params: oc.AdamW(params, fused=True))


# Trainer


class Steep(nn.Module):
    """Its gradient's norm is far above 1."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)

    def forward(self, x):
        return {"loss": 100 * (self.norm(self.linear(x)) - x).square().mean()}


def trainer_inputs(transformers, folder, **arguments):
    arguments = transformers.TrainingArguments(
        folder, max_steps=3, use_cpu=True, save_strategy="no", report_to="none", **arguments
    )
    rows = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
    return {"args": arguments, "train_dataset": [{"x": row} for row in rows]}


def fit_trainer(transformers, folder, cls, keywords, **arguments):
    trainer = transformers.Trainer(
        Steep(),
        **trainer_inputs(transformers, folder, **arguments),
        optimizer_cls_and_kwargs=(cls, {"lr": 0.05} | keywords),
    )
    trainer.train()
    return trainer


def test_trainer_keeps_its_decay_groups_with_our_class_and_options(transformers, folder):
    stock = fit_trainer(transformers, folder, torch.optim.AdamW, {}, weight_decay=0.5)
    options = {"fused": True, "max_grad_norm": 1.0, "skip_nonfinite": True, "ema_decay": 0.5}
    with kernels(4 * 3):
        ours = fit_trainer(transformers, folder, oc.AdamW, options, weight_decay=0.5, max_grad_norm=0)
    groups = ours.optimizer.param_groups
    assert [(len(group["params"]), group["weight_decay"]) for group in groups] == [(1, 0.5), (3, 0)]
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())
    average = oc.ema_state_dict(ours.optimizer, ours.model)["linear.weight"]
    assert_equal(average, ours.optimizer.state[ours.model.linear.weight]["param_ema"])


def test_trainer_resumes_packed_state_bit_for_bit(transformers, folder):
    class Wide(nn.Linear):
        def forward(self, x):
            return {"loss": (super().forward(x.bfloat16()).float() - 1).square().mean()}

    def fit(resume=None):
        inputs = trainer_inputs(transformers, folder, max_grad_norm=0)
        inputs["args"].save_strategy, inputs["args"].save_steps = "steps", 2
        options = {"lr": 0.05, "fused": True, "state_dtype": torch.int8, "master_weights": True}
        trainer = transformers.Trainer(
            Wide(4, 1024, dtype=torch.bfloat16), **inputs, optimizer_cls_and_kwargs=(oc.AdamW, options)
        )
        trainer.train(resume)
        return trainer.optimizer

    unbroken = fit()
    with kernels(2):
        resumed = fit(f"{folder}/checkpoint-2")
    assert_equal(snapshot(resumed), snapshot(unbroken))
    assert snapshot(resumed)[0]["exp_avg"].dtype is torch.int8


@pytest.mark.parametrize("is_built_later", [False, True])
def test_compiling_trainers_own_optimizer_keeps_every_argument(is_built_later, transformers, folder):
    class Compiling(transformers.Trainer):
        def create_optimizer(self, *args, **kwargs):
            return oc.compile(super().create_optimizer(*args, **kwargs))

    arguments = {"learning_rate": 0.03, "adam_beta1": 0.7, "adam_epsilon": 1e-2, "weight_decay": 0.5}
    model = {"model_init": lambda: Steep()} if is_built_later else {"model": Steep()}
    stock = transformers.Trainer(**model, **trainer_inputs(transformers, folder, **arguments))
    stock.train()
    if is_built_later:
        ours = Compiling(**model, **trainer_inputs(transformers, folder, **arguments))
    else:
        ours = transformers.Trainer(Steep(), **trainer_inputs(transformers, folder, **arguments))
        oc.compile(ours.create_optimizer())
    with kernels(3 * 2):
        ours.train()
    assert [group["initial_lr"] for group in ours.optimizer.param_groups] == [0.03, 0.03]
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())


def test_trainer_clips_ahead_of_the_option_unless_told_not_to(transformers, folder):
    options = {"fused": True, "max_grad_norm": 5.0}
    default = fit_trainer(transformers, folder, oc.AdamW, options)
    assert default.optimizer.optimizer.grad_norm == pytest.approx(1.0, rel=1e-4)
    unclipped = fit_trainer(transformers, folder, oc.AdamW, options, max_grad_norm=0)
    assert unclipped.optimizer.optimizer.grad_norm > 5
