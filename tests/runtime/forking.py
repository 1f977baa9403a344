"""Run by `test_process.py`, in a process whose thread pools and exit are its own."""

import os
import signal
import threading
import time
import traceback

import torch

torch.set_num_threads(2)


def in_child(function):
    """Fails if the function does, or hangs."""
    if not (pid := os.fork()):
        signal.alarm(120)
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0, function


class Sign(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            param.sub_(param.grad.sign(), alpha=self.param_groups[0]["lr"])


class Sides:
    """Each tensor is too small for torch to use threads, but together they are enough for a kernel."""

    def __init__(self, cls):
        import optim_compile as oc

        def build():
            torch.manual_seed(0)
            params = [torch.nn.Parameter(torch.randn(160, 160)) for _ in range(2)]
            for param in params:
                grad = torch.randn(160, 160)
                param.grad = grad.to_sparse(1) if cls is torch.optim.SparseAdam else grad
            return cls(params, lr=0.01)

        self.ours, self.stock = oc.compile(build(), strict=True), build()
        self.arguments = [lambda: 1.0] * (cls is torch.optim.LBFGS)

    def step(self):
        for optimizer in (self.ours, self.stock):
            optimizer.step(*self.arguments)
        params = (optimizer.param_groups[0]["params"] for optimizer in (self.ours, self.stock))
        torch.testing.assert_close(*params, rtol=1e-3, atol=1e-3)


def thread_count():
    return len(os.listdir("/proc/self/task"))


def before_the_import():
    torch.optim.SGD([torch.ones(1)])  # This imports Dynamo once, and not in each child.
    torch.ones(1 << 20).add_(1)

    def step_and_fork_again():
        sides = Sides(torch.optim.SGD)
        sides.step()
        in_child(sides.step)

    in_child(step_and_fork_again)


def after_steps():
    for cls in (torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Muon, torch.optim.LBFGS, Sign):
        sides = Sides(cls)
        sides.step()
        in_child(sides.step)
        sides.step()

    def kernel_has_threads():
        sides.ours.step()
        assert thread_count() > 1

    in_child(kernel_has_threads)
    sides.ours.step()
    in_child(lambda: torch.ones(1 << 20).add_(1))


def while_another_thread_compiles():
    is_compiling = threading.Event()

    def slow_backend(module, inputs):
        is_compiling.set()
        time.sleep(0.3)
        return module

    thread = threading.Thread(
        target=torch.compile(lambda x: x + 1, backend=slow_backend), args=[torch.ones(1)]
    )
    thread.start()
    is_compiling.wait()
    in_child(lambda: Sides(Sign).step())
    thread.join()


def leave_patches_in_force():
    import optim_compile as oc

    thread = threading.Thread(target=oc.install)
    thread.start()
    thread.join()
    scaled = torch.compile(lambda x, bound: x.clamp(min=bound), backend="aot_eager")
    for bound in (0.5, 1.0):
        scaled(torch.ones(2), bound)


if __name__ == "__main__":
    before_the_import()
    after_steps()
    while_another_thread_compiles()
    leave_patches_in_force()
