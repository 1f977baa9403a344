"""Small optimizers with one planted fault each, on the marked line, and each one's cure."""

import logging
import math
import time

import numpy
import torch

log = logging.getLogger(__name__)


class Base(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    state = self.state[p]
                    state["step"] = state.get("step", 0) + 1
                    self.update(p, state, group)


class ItemInBranch(Base):
    def update(self, p, state, group):
        scale = 1.0
        if p.grad.norm().item() > 1:  # fault
            scale = 0.5
        p.sub_(p.grad * scale, alpha=group["lr"])


class ItemInBranchCured(Base):
    def update(self, p, state, group):
        scale = torch.where(p.grad.norm() > 1, 0.5, 1.0)
        p.sub_(p.grad * scale, alpha=group["lr"])


class TensorInBranch(Base):
    def update(self, p, state, group):
        if p.grad.abs().max() < 100:  # fault
            p.sub_(p.grad, alpha=group["lr"])


class TensorInBranchCured(Base):
    def update(self, p, state, group):
        p.copy_(torch.where(p.grad.abs().max() < 100, p.sub(p.grad, alpha=group["lr"]), p))


class Prints(Base):
    def update(self, p, state, group):
        print("stepping", p.shape)  # fault
        p.sub_(p.grad, alpha=group["lr"])


class PrintsCured(Base):
    def __init__(self, params):
        super().__init__(params)
        self.register_step_post_hook(self.report)

    @staticmethod
    def report(optimizer, *_):
        print("stepped")

    def update(self, p, state, group):
        p.sub_(p.grad, alpha=group["lr"])


class Logs(Base):
    def update(self, p, state, group):
        p.sub_(p.grad, alpha=group["lr"])
        log.info("stepped")  # fault


class LogsCured(Base):
    def update(self, p, state, group):
        p.sub_(p.grad, alpha=group["lr"])
        if not torch.compiler.is_compiling():
            log.info("stepped")


class ReadsTheClock(Base):
    def update(self, p, state, group):
        p.sub_(p.grad, alpha=group["lr"])
        self.last_step = time.time()  # fault


class ReadsTheClockCured(Base):
    def __init__(self, params):
        super().__init__(params)
        self.register_step_post_hook(self.read_clock)

    @staticmethod
    def read_clock(optimizer, *_):
        optimizer.last_step = time.time()

    def update(self, p, state, group):
        p.sub_(p.grad, alpha=group["lr"])


class NumPyOnTensors(Base):
    def update(self, p, state, group):
        direction = torch.from_numpy(numpy.sign(p.grad.numpy()))  # fault
        p.sub_(direction, alpha=group["lr"])


class NumPyOnTensorsCured(Base):
    def update(self, p, state, group):
        p.sub_(torch.sign(p.grad), alpha=group["lr"])


class NumPyOnNumbers(Base):
    def update(self, p, state, group):
        p.sub_(p.grad, alpha=group["lr"] / numpy.sqrt(state["step"]))  # fault


class NumPyOnNumbersCured(Base):
    def update(self, p, state, group):
        p.sub_(p.grad, alpha=group["lr"] / math.sqrt(state["step"]))


class MaskedShape(Base):
    def update(self, p, state, group):
        scale = p.grad[p.grad > 0].sum()  # fault
        p.sub_(p.grad / (1 + scale), alpha=group["lr"])


class MaskedShapeCured(Base):
    def update(self, p, state, group):
        scale = torch.where(p.grad > 0, p.grad, 0).sum()
        p.sub_(p.grad / (1 + scale), alpha=group["lr"])


WARM_UP = [0.01 * (step + 1) for step in range(100)]


class CounterAsIndex(Base):
    def update(self, p, state, group):
        warm_up = WARM_UP[state["step"]]  # fault
        p.sub_(p.grad, alpha=group["lr"] * warm_up)


class CounterAsIndexCured(Base):
    def __init__(self, params):
        super().__init__(params)
        self.register_step_pre_hook(self.look_up)

    @staticmethod
    def look_up(optimizer, *_):
        for group in optimizer.param_groups:
            group["count"] = group.get("count", 0) + 1
            group["warm_up"] = WARM_UP[group["count"]]

    def update(self, p, state, group):
        p.sub_(p.grad, alpha=group["lr"] * group["warm_up"])


class RateAsKey(Base):
    def update(self, p, state, group):
        scale = {0.0: 0.0}.get(group["lr"], 1.0)
        p.sub_(p.grad, alpha=group["lr"] * scale)


class RateInText(Base):
    def update(self, p, state, group):
        state["label"] = f"lr={group['lr']:.6f}"  # fault
        p.sub_(p.grad, alpha=group["lr"])


class RateInTextCured(Base):
    def update(self, p, state, group):
        state["label"] = group["lr"]
        p.sub_(p.grad, alpha=group["lr"])


class GrowingList(Base):
    def update(self, p, state, group):
        state.setdefault("norms", []).append(p.grad.norm())  # fault
        p.sub_(p.grad / (1 + torch.stack(state["norms"]).sum()), alpha=group["lr"])


class GrowingListCured(Base):
    def update(self, p, state, group):
        state["norms"] = state.get("norms", 0) + p.grad.norm()
        p.sub_(p.grad / (1 + state["norms"]), alpha=group["lr"])


class ReplacesData(Base):
    def update(self, p, state, group):
        p.data = p.data - group["lr"] * p.grad  # fault


class ReplacesDataCured(Base):
    def update(self, p, state, group):
        p.copy_(p - group["lr"] * p.grad)


class Flattens(Base):
    def update(self, p, state, group):
        overlap = torch.vdot(p.view(-1), p.grad.view(-1))  # fault
        p.sub_(p.grad * overlap.sigmoid(), alpha=group["lr"])


class FlattensCured(Base):
    def update(self, p, state, group):
        overlap = (p * p.grad).sum()
        p.sub_(p.grad * overlap.sigmoid(), alpha=group["lr"])


class ListOfValues(Base):
    def update(self, p, state, group):
        p.sub_(p.grad, alpha=group["lr"] * sum(p.flatten().tolist()))  # fault


class ListOfValuesCured(Base):
    def update(self, p, state, group):
        p.sub_(p.grad * p.sum(), alpha=group["lr"])


class CountsInTheLoop(Base):
    seen = 0

    def update(self, p, state, group):
        self.seen += 1  # fault
        p.sub_(p.grad, alpha=group["lr"] / self.seen)


class CountsInTheLoopCured(Base):
    seen = 0

    def step(self):
        self.seen += 1
        super().step()

    def update(self, p, state, group):
        p.sub_(p.grad, alpha=group["lr"] / self.seen)


class DrawsNoise(Base):
    def update(self, p, state, group):
        p.sub_(p.grad + torch.randn_like(p), alpha=group["lr"])  # fault


class DrawsNoiseCured(Base):
    def __init__(self, params):
        super().__init__(params)
        self.register_step_pre_hook(self.draw)

    @staticmethod
    def draw(optimizer, *_):
        for p in optimizer.param_groups[0]["params"]:
            optimizer.state[p]["noise"] = torch.randn_like(p)

    def update(self, p, state, group):
        p.sub_(p.grad + state["noise"], alpha=group["lr"])


class PrintsNowAndThen(Base):
    def update(self, p, state, group):
        if state["step"] % 10 == 0:
            print("another ten")
        p.sub_(p.grad, alpha=group["lr"])


class ReadsTheClockLater(Base):
    def update(self, p, state, group):
        if state["step"] >= 20:
            state["time"] = time.time()
        p.sub_(p.grad, alpha=group["lr"])


class CallsStockStep(torch.optim.Adam):
    def step(self, closure=None):
        super().step(closure)  # fault
        with torch.no_grad():
            for p in self.param_groups[0]["params"]:
                p.clamp_(-1, 1)


class CallsStockStepCured(torch.optim.Adam):
    def __init__(self, params):
        super().__init__(params)
        self.register_step_post_hook(self.clamp)

    @staticmethod
    @torch.no_grad()
    def clamp(optimizer, *_):
        for p in optimizer.param_groups[0]["params"]:
            p.clamp_(-1, 1)


class ManyBreaks(Base):
    def update(self, p, state, group):
        print("before")
        if p.grad.isnan().any():
            return
        if state["step"] > 1 and p.norm().item() > 1:
            self.last_step = time.time()
        p.sub_(p.grad, alpha=group["lr"])


class WrongWhenCompiled(Base):
    def update(self, p, state, group):
        is_wrong = hasattr(self, "_stepper") and state["step"] > 3 and p.dim() == 1
        state["average"] = state.get("average", p.grad) * (0.8 if is_wrong else 0.9) + p.grad
        p.sub_(state["average"], alpha=group["lr"])


class Plain(Base):
    def update(self, p, state, group):
        p.sub_(p.grad, alpha=group["lr"])


class Branches(Base):
    def update(self, p, state, group):
        rate = group["lr"] * (0.5 if state["step"] % 8 == 0 else 1)
        p.sub_(p.grad if state["step"] < 6 else p.grad.sign(), alpha=rate)


class BreaksOnOneSize(Base):
    def update(self, p, state, group):
        if p.numel() == 5:
            print("five")  # fault
        p.sub_(p.grad, alpha=group["lr"])


class NeedsTrain(Plain):
    """As in a schedule-free optimizer, each switch of the mode moves the parameters."""

    is_training = False

    @torch.no_grad()
    def train(self, mode=True):
        if mode != self.is_training:
            self.is_training = mode
            torch._foreach_mul_(self.param_groups[0]["params"], 2.0 if mode else 0.5)

    def eval(self):
        self.train(False)

    def update(self, p, state, group):
        if not self.is_training:
            raise RuntimeError("call train() first")
        super().update(p, state, group)


class StepsOnlyOne(NeedsTrain):
    def __init__(self, params):
        super().__init__(params[-1:])


class Wraps(torch.optim.Optimizer):
    """It needs a closure, and its inner optimizers have the parameters in another order."""

    def __init__(self, params, inner=torch.optim.Adam):
        params = list(params)
        super().__init__(params, {})
        self.inners = [inner(part) for part in (params[1:], params[:1]) if part]

    def step(self, closure):
        closure()
        for inner in self.inners:
            inner.step()
