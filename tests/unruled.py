"""An optimizer without a rule, as a config of the harness."""

import torch

from optim_compile.tools.harness.configs import Config


class Normalised(torch.optim.Optimizer):
    """It calls libdevice, and reduces each tensor."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                state = self.state[param]
                if not state:
                    state["mean"], state["square"] = torch.zeros_like(param), torch.zeros_like(param)
                mean = state["mean"].mul_(0.9).add_(param.grad, alpha=0.1)
                square = state["square"].mul_(0.99).addcmul_(param.grad, param.grad, value=0.01)
                update = torch.atan2(mean, square.sqrt()).tanh()
                param.sub_(update / (update.norm() + 1e-6) * group["lr"])


UNRULED = [Config(Normalised)]
