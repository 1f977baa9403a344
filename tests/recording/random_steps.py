"""Random optimizers as users write them, and a driver that compares a stepper with eager on them.

`python tests/recording/random_steps.py START STOP` runs a range of seeds. Add `--source` to print the
programs of those that fail.
"""

import argparse
import copy
import io
import itertools
import linecache
import operator
import random
import re
import sys
import warnings
from collections import Counter, defaultdict, deque
from contextlib import nullcontext, redirect_stdout
from textwrap import indent
from types import FunctionType
from typing import NamedTuple

import numpy
import torch

import optim_compile as oc
from optim_compile.tools.harness.launches import count_launches

STEPS = 10

# Each paragraph of the tables below is one twist, and each line names the slot of the program that it goes
# in. `pre` and `post` are before and after a parameter's update, `group` and `after` surround a group's
# loops, and `start` and `end` surround the step. `<<a ; b>>` is a choice, and `<name>` draws from BLANKS.
BLANKS = {
    "k": "2 ; 3 ; 4",
    "scale": "0.5 ; 0.75 ; 0.3 ; 1.25",
    "later": """self.steps > <k> ; self.steps > 5 ; self.steps % <k> == 0 ; self.steps == 3 + <k> ;
        self.steps in (4, 5, 8) ; self.steps > <k> + 2 ; self.switch ; 3 < self.steps <= 7""",
    "own": """p.ndim > 1 ; p.dim() == 1 ; p.numel() > 9 ; p.numel() % 2 ; p.shape == (4, 3) ;
        len(p.shape) and p.size(0) > 3 ; p.shape[-1:] == (3,) ; p.dtype == torch.float64 ;
        p.is_contiguous() ; max(p.shape, default=0) < 5 ; getattr(p, "marked", False) ;
        hasattr(p, "marked") ; p.depth > 1 ; p.label.endswith("bias") ; state["step"] > <k> ;
        state["step"] % <k> == 0 ; state["step"] < self.steps ; group["flag"] ; group["lr"] > 0.1""",
    "place": """i == 0 ; i % 2 ; i > 1 ; i == len(group["params"]) - 1 ; p is group["params"][0] ;
        p is not group["params"][-1] ; p is self.favourite ; id(p) in self.ids ; p in self.chosen ;
        any(p is q for q in group["params"][:2]) ; group["params"][i - 1].grad is None ;
        p.shape == group["params"][0].shape ; group is self.param_groups[-1]""",
    "when": """<later> ; <own> ; <own> ; (<later>) and (<own>) ; (<later>) and (<own>) ;
        (<later>) and (<place>) ; (<later>) and (<place>) ; (<own>) and not (<later>) ; <place>""",
    "rarely": "self.steps in (5, 7) and (<own>) ; self.steps == 3 + <k> and (<place>)",
}

# These treat each parameter by itself, unless their condition does not, and they add no tensor maths.
INDEPENDENT = """
pre    | if <when>:
pre    |     rate = rate * <scale>

pre    | rate = rate * (<scale> if <when> else 1)
pre    | beta = <<beta ; min(beta, 1 - 1 / (self.steps + 1)) ; 0.5 if <own> else beta>>

pre    | if <when>:
pre    |     continue

pre    | rate = rate / <<max(1, p.numel()) ** 0.5 ; (1 + p.ndim) ; (1 + sum(p.shape)) ; (1 + p.depth)>>

pre    | rate = rate * <<min(1.0, t / 4) ; math.cos(t / 9) ; 0.5 ** (t // 3) ; numpy.sqrt(1 / t)>>

pre    | rate = rate * <<[1.0, 0.5, 0.25][int(t) % 3] ; {0: 0.5}.get(t % 3, 1) ; round(t / 4) / 2>>

pre    | rate = rate / <<len(str(int(t) ** 3)) ; (1 + divmod(t, 3)[1]) ; (1 + (int(t) & 1)) ; (-t // 4)>>

pre    | state["gain"] = state.get("gain", <<1 ; 1.0 ; True>>)
pre    | if <when>:
pre    |     state["gain"] *= <scale>
pre    | rate = rate * state["gain"]

pre    | for _ in range(<<p.ndim ; int(t) % 3 ; p.depth>>):
pre    |     rate = rate * <scale>

pre    | left = t
pre    | while left > 3:
pre    |     left, rate = left - 3, rate * 0.5

post   | if <when>:
post   |     state["note"] = <<rate ; self.steps ; None ; p.shape ; p.numel() ; (rate, p.ndim) ; p.ndim > 1>>
post   | else:
post   |     state.pop("note", None)

post   | if <rarely>:
post   |     <<state.clear() ; del self.state[p] ; self.state[p] = {} ; del state["step"]>>

post   | if <when>:
post   |     <<self.state[p] = dict(state) ; state["m"] = state.pop("m") ; state["step"] *= 0>>

post   | if <when>:
post   |     state["alias"] = <<state["m"] ; p.grad ; p.data ; p ; state["m"].detach() ; state["step"]>>

post   | if <when>:
post   |     state["m"] = <<p.grad ; p.grad.data ; p.data ; torch.zeros_like(p) ; state["m"].data>>

fresh  | state["spare"] = <<torch.ones_like(p) ; state["m"]>>
post   | if <when>:
post   |     state["m"], state["spare"] = state["spare"], state["m"]

fresh  | state["history"] = <<[] ; collections.deque(maxlen=3)>>
post   | state["history"].append(<<rate ; self.steps ; p.grad ; state["m"]>>)
pre    | rate = rate / (1 + len(state["history"]))

fresh  | state["inner"] = {"hits": 0, "pair": [0.5, state["m"]]}
pre    | if <when>:
pre    |     state["inner"]["hits"] += 1
pre    |     state["inner"]["pair"][0] *= <scale>
pre    | rate = rate * state["inner"]["pair"][0]

top    | class Box:
top    |     level = 1
top    |     def lower(self):
top    |         self.level *= 0.75
fresh  | state["box"] = Box()
pre    | if <when>:
pre    |     state["box"].lower()
pre    | rate = rate * state["box"].level

pre    | if <when>:
pre    |     p.visits = getattr(p, "visits", 0) + 1
pre    | rate = rate / (1 + getattr(p, "visits", 0))

post   | if <when>:
post   |     p.grad = None

method | @property
method | def warmth(self):
method |     return min(1, self.steps / 5)
pre    | rate = rate * self.warmth

method | @staticmethod
method | def factor(shape, *rest, floor=0.25, **more):
method |     return max(floor, len(shape) / 3, *rest) * more.get("extra", 1)
pre    | rate = rate * self.factor(p.shape, <<0.5 ; 1 / t ; floor=0.1 ; **{"extra": 1 / t}>>)

top    | @functools.lru_cache(None)
top    | def discount(count):
top    |     return 1 / (1 + count)
pre    | rate = rate * discount(<<t ; p.numel() ; self.steps>>)

pre    | try:
pre    |     rate = rate / <<(t - 4) ; (t % 3) ; p.shape[1] ; [1, 2, 3][int(t)] ; state["absent"]>>
pre    | except (ArithmeticError, LookupError) as error:
pre    |     state["failed"] = isinstance(error, LookupError)
pre    | <<else ; finally>>:
pre    |     state["tries"] = state.get("tries", 0) + 1

group  | group["count"] = group.get("count", 0) + 1
pre    | rate = rate / group["count"] ** 0.5

<<group ; after>> | if <later>:
<same> |     group["lr"] <<*= 0.75 ; = group["lr"] * 0.75>>

group  | if (<later>) and group is self.param_groups[0]:
group  |     continue

start  | if <later>:
start  |     return <<None ; loss ; "skipped">>

end    | loss = <<self.steps ; (loss, rate) ; {"lr": group["lr"]} ; [len(s) for s in self.state.values()]>>

start  | self.state["all"]["count"] = self.state["all"].get("count", 0) + 1
pre    | rate = rate / self.state["all"]["count"]

group  | live = [q for q in group["params"] if q.grad is not None]
pre    | rate = rate / <<len(live) ; (1 + sum(q.numel() for q in live)) ; (1 + max(q.ndim for q in live))>>

group  | odd = <<any ; all ; sum>>(q.grad is <<None ; not None>> for q in group["params"])
pre    | rate = rate / (1 + odd)

group  | head = next((q for q in group["params"] if q.grad is not None), None)
pre    | rate = rate / (1 + <<head.ndim ; int(self.state[head].get("step", 0)) ; (head is p)>>)

group  | kept = []
pre    | if <when>:
pre    |     kept.append(<<p ; state ; rate ; (p.ndim, t)>>)
after  | <<self.kept = kept ; group["kept"] = len(kept) ; loss = kept[:1] ; self.kept = kept[::-1]>>

after  | for q in <<group["params"] ; group["params"][1:] ; group["params"][::2] ; list(self.state)>>:
after  |     self.state[q]["sweeps"] = self.state[q].get("sweeps", 0) + 1

start  | shared_draw = <<random.random() ; numpy.random.rand() ; random.choice([0.5, 1])>>
pre    | rate = rate * shared_draw
"""

# These carry something from one iteration to another, or out of the loop.
COUPLED = """
pre    | if <later>:
pre    |     rate = rate * <<0.8**i ; (i + 1) / len(group["params"]) ; [1, 0.5][i % 2]>>

<<start ; group>> | count = 0
pre    | if <when>:
pre    |     count += <<1 ; p.numel() ; t>>
<<pre ; post ; end>> | <<rate = rate / (1 + count) ; self.count = count>>

start  | is_first = True
pre    | if (<when>) and is_first:
pre    |     is_first, rate = False, rate * <scale>

start  | sticky = 1.0
pre    | if <when>:
pre    |     sticky = <<<scale> ; 1 / t ; 1 / (1 + p.ndim)>>
pre    | rate = rate * sticky

start  | previous = None
pre    | if (<later>) and previous is not None:
pre    |     rate = rate / (1 + <<previous.ndim ; int(self.state[previous].get("step", 0))>>)
pre    | previous = p

pre    | if self.steps < 6 or (<own>):
pre    |     stale = 1 / (1 + p.depth)
pre    | rate = rate * stale

after  | if <later>:
after  |     <<self.last = p ; state["is_last"] = self.steps ; group["last"] = rate ; loss = p.shape>>

init   | self.tally = 0
pre    | if <when>:
pre    |     self.tally <<+= 1 ; = p.depth ; = max(self.tally, t) ; = self.steps ; += rate>>
pre    | rate = rate / <<1 ; (1 + abs(self.tally))>>

<<pre ; post>> | if <when>:
<same> |     group[<<"lr" ; "beta">>] *= 0.9

pre    | if <when>:
pre    |     <<group["flag"] = not group["flag"] ; self.switch = not self.switch>>
pre    | rate = rate * (1 + group["flag"] + self.switch) / 3

pre    | rate = rate * group.setdefault(<<"first" ; f"at {self.steps}">>, 1 / (1 + p.depth))

top    | TICKS = 0
top    | def tick():
top    |     global TICKS
top    |     TICKS += 1
top    |     return TICKS
pre    | if <when>:
pre    |     rate = rate / tick()

start  | cell = 1.0
start  | def shrink():
start  |     nonlocal cell
start  |     cell *= 0.9
pre    | if <when>:
pre    |     shrink()
<<pre ; end>> | rate = self.cell = rate * cell

top    | def ENTER(seen=[]):
top    |     seen.append(len(seen))
top    |     return len(seen)
pre    | if <when>:
pre    |     rate = rate / ENTER()

method | @property
method | def ticket(self):
method |     self.tickets = getattr(self, "tickets", 0) + 1
method |     return self.tickets
pre    | if <when>:
pre    |     rate = rate / self.ticket

group  | thunks = []
pre    | thunks.append(<<lambda: p.depth ; lambda p=p: p.depth>>)
after  | self.depths = [thunk() for thunk in thunks]

<<pre ; post>> | if <when>:
<same> |     LOG.append(<<p.label ; (self.steps, rate) ; p ; state["step"]>>)

start  | trail = []
pre    | trail.append(p.depth)
pre    | if <later>:
pre    |     rate = rate / (1 + <<len(trail) ; trail[0] ; sum(trail) ; trail[-2:][0] ; trail.pop()>>)

<<init ; start>> | self.table = {}
pre    | key = <<p ; id(p) ; p.shape ; p.ndim ; p.label ; t>>
pre    | if <when>:
pre    |     self.table[key] = self.table.get(key, 0) + 1
pre    | rate = rate / (1 + <<self.table.get(key, 0) ; len(self.table)>>)

start  | seen = set()
pre    | mark = <<p ; id(p) ; p.shape ; p.data_ptr()>>
pre    | if (<later>) and mark in seen:
pre    |     continue
pre    | seen.add(mark)

init   | self.cache = [[None, None] for _ in range(3)]
pre    | cached = self.cache[int(t) % 3]
pre    | if cached[0] != t:
pre    |     cached[:] = t, rate / <<t ; (1 + p.depth)>>
pre    | rate = cached[1]

<<init ; start>> | self.stream = <<itertools.count(1) ; iter(range(1, 9)) ; iter([2, 3])>>
pre    | if <when>:
pre    |     rate = rate / next(self.stream, 1)

init   | self.common = {"uses": 0}
fresh  | state["common"] = self.common
pre    | if <when>:
pre    |     state["common"]["uses"] += 1
pre    | rate = rate / (1 + state["common"]["uses"])

pre    | if <when>:
pre    |     other = self.state[group["params"][<<0 ; -1 ; i - 1>>]]
pre    |     <<other["poked"] = p.depth ; state["peer"] = other.get("m") ; rate = rate / (1 + len(other))>>
pre    |     rate = rate / <<1 ; (1 + int(other.get("step", 0)))>>

pre    | rate = rate / <<len(self.state) ; (1 + sum(int(s.get("step", 0)) for s in self.state.values()))>>

<<pre ; post>> | if <when>:
<same> |     <<break ; break ; return p.label>>

pre    | if <when>:
pre    |     break
else   | self.finished = self.steps

pre    | if <when>:
pre    |     group["params"][<<-1 ; i - 1 ; (i + 1) % len(group["params"])>>].marked = True
pre    | rate = rate / (1 + hasattr(p, "marked"))

post   | if <when>:
post   |     group["params"][-1].grad = None

<<group ; after>> | if <later>:
<same> |     <<group["params"].reverse() ; random.shuffle(group["params"]) ; self.state.clear()>>

<<pre ; post>> | if <rarely>:
<same> |     <<raise ValueError(f"{p.label} at {self.steps}") ; assert p.ndim > 5, p.shape ; state["absent"]>>

<<pre ; post>> | if <rarely>:
<same> |     <<w.add_(torch.ones(7, 11)) ; grad.view(7, 11) ; grad.sum(5) ; grad.long().mul_(0.5) ; w & w>>

pre    | rate = rate / <<(t - 5) ; math.sqrt(7.5 - t) ; (self.steps - 5)>>

post   | try:
post   |     if <when>:
post   |         state["m"].<<add_(torch.ones(7, 11)) ; mul_(1j) ; mul_(None) ; lerp_(grad.half(), 0.5)>>
post   | except (RuntimeError, TypeError):
post   |     state["errors"] = state.get("errors", 0) + 1

pre    | if <when>:
pre    |     rate = rate * <<random.random() ; numpy.random.uniform() ; torch.rand(()).item()>>

pre    | if <when>:
pre    |     options = [0.25, 0.5, 1.0]
pre    |     <<random ; numpy.random>>.shuffle(options)
pre    |     rate = rate * options[0]

init   | self.dice = <<random.Random(1) ; numpy.random.RandomState(1)>>
pre    | if (<when>) and self.dice.random() < 0.5:
pre    |     continue

<<pre ; post>> | if <when>:
<same> |     <<print(p.label, self.steps) ; print("again") ; warnings.warn(f"{p.ndim} dimensions", Notice)>>
"""

# These read values. Rounding to half precision could tip their branches, so such programs go without.
READING = """
pre    | if <<not torch.isfinite(grad).all() ; grad.isnan().any() ; math.isnan(grad.sum())>>:
pre    |     <<continue ; return "not finite" ; raise FloatingPointError(p.label)>>

pre    | size = grad.norm().item()
pre    | if size != size:
pre    |     continue
pre    | rate = rate / max(1.0, size)

pre    | try:
pre    |     rate = rate * min(1, 1 / float(grad.norm()))
pre    | except ZeroDivisionError:
pre    |     state["zeros"] = state.get("zeros", 0) + 1

pre    | if (<when>) and <<grad.sum() > 0.1 ; w.sum().item() > 0.1 ; bool((state["m"] > 0.5).any())>>:
pre    |     rate = rate * <scale>

post   | if <when>:
post   |     state["read"] = <<w.sum().item() ; state["m"].tolist() ; float(w.detach().numpy().sum())>>

start  | if any(q.grad.isnan().any() for g in self.param_groups for q in g["params"] if q.grad is not None):
start  |     return None

start  | moved = 0.0
post   | if <when>:
post   |     moved += w.norm().item()
<<pre ; end>> | rate = self.moved = rate / (1 + moved)
"""

# These add tensor ops, so each one costs a compile.
TENSORS = """
pre    | if <when>:
pre    |     <<w.mul_(1 - rate / 4) ; grad = grad.add(w, alpha=0.1) ; grad.mul_(0.5) ; p.grad = grad = -grad>>

post   | if <when>:
post   |     state["old"] = <<w.clone() ; p.data ; p.detach()>>
post   |     p.data = <<p.data * 0.75 ; p.data.clone() ; state["m"]>>

post   | if <when>:
post   |     <<w[..., None][:1] ; w.unsqueeze(0) ; w.view_as(w) ; state["m"][None]>>.<<mul_(0.5) ; zero_()>>

post   | if (<when>) and p.ndim == 2:
post   |     <<w[:1] = 0.5 ; w.t().mul_(0.5) ; w.diagonal().add_(0.1) ; state["view"] = state["m"][1:]>>

post   | torch.<<mul(w, 0.5 ; add(w, grad ; neg(state["m"]>>, out=<<state["m"] ; w ; grad>>)

pre    | before = <<w ; w.clone() ; w.detach() ; w.to(w.dtype) ; w.double() ; w.contiguous() ; w * 1>>
post   | state["change"] = <<w.sum() - before.sum() ; before>>

post   | if <when>:
post   |     <<p.grad.zero_() ; state["m"].copy_(w) ; state["m"] = grad.clone() ; w.clamp_(-0.5, 0.5)>>

pre    | if <when>:
pre    |     grad = grad + 0.1 * <<torch.randn_like(grad) ; torch.empty_like(grad).uniform_()>>

init   | self.noise = torch.Generator().manual_seed(1)
post   | w.add_(torch.rand(p.shape, generator=self.noise, dtype=p.dtype), alpha=0.1)

<<start ; group>> | total = <<0.0 ; torch.zeros((), dtype=torch.float64)>>
<<pre ; post>> | total <<+= ; = total +>> <<grad ; w ; state["m"]>>.square().sum()
<<end ; end ; post>> | <<loss = total ; self.total = total ; state["total"] = total>>

init   | self.running = torch.zeros((), dtype=torch.float64)
post   | self.running.<<add_ ; add_ ; mul_(0.5).add_ ; copy_>>(grad.abs().sum())
pre    | if <later>:
pre    |     grad = grad / (1 + self.running)

group  | norms = [q.grad.norm() for q in group["params"] if q.grad is not None]
group  | clip = (1 / (torch.stack(norms).<<norm ; sum ; max>>() + 0.5)).clamp(max=1) if norms else None
pre    | <<grad = grad * clip ; grad.mul_(clip)>>

start  | sizes = []
post   | if <when>:
post   |     sizes.append(w.norm())
end    | loss = torch.stack(sizes) if sizes else None

pre    | if <when>:
pre    |     grad = grad + group["params"][<<0 ; -1 ; i - 1>>].data.sum().tanh()

start  | carried = 0.0
pre    | if <later>:
pre    |     grad = grad + carried
pre    | carried = grad.sum().tanh()

init   | self.scratch = {}
post   | scratch = self.scratch.setdefault((p.shape, p.dtype), torch.zeros_like(p))
post   | w.sub_(scratch.<<copy_(grad) ; lerp_(grad, 0.5)>>, alpha=0.1)

pre    | if p.ndim == 2:
pre    |     grad = <<grad @ (grad.T @ grad).tanh() / 4 ; torch.mm((w @ w.t()).tanh(), grad) / 4>>
"""

CLOSURES = """
start  | if closure is not None:
start  |     with torch.enable_grad():
start  |         loss = closure()

start  | if closure is not None and (<later>):
start  |     loss = torch.enable_grad()(closure)()

<<end ; after>> | if closure is not None:
<same> |     with torch.enable_grad():
<same> |         loss = closure()

start  | if closure is not None:
start  |     with torch.enable_grad():
start  |         loss = closure()
start  |     if <later>:
start  |         for q in self.param_groups[0]["params"]:
start  |             if q.grad is not None:
start  |                 q.data.add_(q.grad, alpha=0.05)
start  |         with torch.enable_grad():
start  |             closure()
"""

# Each update is written for one parameter, and then for lists.
UPDATES = [
    (
        "w.add_(grad, alpha=-rate)",
        'torch._foreach_add_(ws, grads, alpha=-group["lr"])',
    ),
    (
        'state["m"].mul_(beta).add_(grad)\nw.add_(state["m"], alpha=-rate)',
        """ms = [state["m"] for state in states]
torch._foreach_mul_(ms, <<[group["beta"]] * len(ms) ; betas>>)
torch._foreach_add_(ms, grads)
torch._foreach_sub_(ws, torch._foreach_mul(ms, [float(rate) for rate in rates]))""",
    ),
    (
        """state["m"].lerp_(grad, 1 - beta)
state["v"].mul_(0.9).addcmul_(grad, grad, value=0.1)
w.addcdiv_(state["m"], state["v"].sqrt().add_(0.5), value=-rate / (1 - 0.5**t))""",
        """ms, vs = zip(*((state["m"], state["v"]) for state in states))
torch._foreach_lerp_(ms, grads, 1 - group["beta"])
torch._foreach_mul_(vs, 0.9)
torch._foreach_addcmul_(vs, grads, grads, value=0.1)
roots = torch._foreach_sqrt(vs)
torch._foreach_add_(roots, 0.5)
torch._foreach_addcdiv_(ws, ms, roots, [-float(rate) / (1 - 0.5**t) for rate, t in zip(rates, ts)])""",
    ),
    (
        'state["m"] = beta * state["m"] + grad\nw -= rate * state["m"]',
        """for state, m in zip(states, torch._foreach_add([state["m"] for state in states], grads)):
    state["m"] = m
torch._foreach_add_(ws, [state["m"] for state in states], alpha=-group["lr"])""",
    ),
]

# None of these has a jump or a steep slope, so a difference in rounding stays small.
MATHS = [
    "u = <<u.tanh() ; u.clamp(-1, 1) ; torch.sigmoid(u) ; -u ; u.abs() ; u / (1 + u * u) ; u.sin()>>",
    "u = <<torch.maximum(u, w) ; torch.where(u > 0, u, u * beta) ; u.lerp(w, 0.25) ; u * w.cos()>>",
    "u = u / (1 + <<u.norm() ; u.abs().sum() ; w.norm() ; u.square().sum().sqrt() ; grad.norm(1)>>)",
    "if p.ndim > 1:\n    u = u - u.<<mean ; sum>>(<<0 ; -1 ; tuple(range(1, p.ndim))>>, keepdim=True) / 4",
    "if p.ndim > 1:\n    flat = u.flatten(1)\n    u = ((flat @ flat.T).tanh() @ flat).view(p.shape) / 4",
    "u = u.reshape(-1).<<cumsum(0) ; flip(0) ; mul(0.5)>>.reshape(p.shape).tanh()",
    'state["m"].<<lerp_(u, 0.5) ; mul_(beta).sub_(u) ; copy_(u)>>\nu = <<state["m"] ; u + state["m"]>>',
    'u, state["m"] = state["m"], <<u ; u.clone() ; u * beta>>',
    "u = u.clone()\n<<u.mul_(beta) ; u[..., None].add_(0.1) ; torch.tanh(u, out=u) ; u /= t>>",
    'u = u * (1 - 0.5 ** torch.as_tensor(state["step"], dtype=torch.float64))',
]

COUNTERS = [
    *[("0", 'state["step"]')] * 4,
    ("0.0", 'state["step"]'),
    ("torch.tensor(0.0)", 'state["step"].item()'),
    ("torch.zeros((), dtype=torch.int64)", 'int(state["step"])'),
]

LOOPS = [
    *['for p in group["params"]:'] * 8,
    'for p in <<reversed(group["params"]) ; group["params"][1:] ; group["params"][::-1]>>:',
    'for p in <<list(group["params"]) ; sorted(group["params"], key=torch.numel) ; self.live(group)>>:',
    'for p in <<self.live(group) ; filter(lambda q: q.grad is not None, group["params"])>>:',
]
COUNTED_LOOPS = [
    'for i, p in enumerate(group["params"]):',
    'for i in range(len(group["params"])):\n    p = group["params"][i]',
    'for i, p in zip(itertools.count(), group["params"]):',
]

ROW = "p, w, grad, state, rate, beta, t"
LISTS = "ps, ws, grads, states, rates, betas, ts"
SECOND_LOOPS = [
    f"for {ROW} in zip({LISTS}):",
    f"for j, ({ROW}) in enumerate(zip({LISTS})):",
    f"for j in range(len(ps)):\n    {ROW} = " + ", ".join(f"{name}[j]" for name in LISTS.split(", ")),
]

HEADER = """import collections, functools, itertools, math, random, warnings
import numpy, torch
LOG = []
class Notice(UserWarning):
    pass"""

INIT = """super().__init__(groups, {"lr": lr, "beta": 0.75, "flag": False})
self.steps, self.switch = 0, False
params = [p for group in self.param_groups for p in group["params"]]
self.favourite, self.chosen, self.ids = params[1], set(params[::2]), {id(p) for p in params[1:3]}"""

LIVE = """def live(self, group):
    for p in group["params"]:
        if p.grad is not None:
            yield p"""


class Program(NamedTuple):
    seed: int
    source: str
    dtypes: tuple[torch.dtype, ...]
    takes_closure: bool


def fill(text, rng):
    """Draws for the blanks, and makes the choices."""

    def pick(options):
        return rng.choice(options.split(";")).strip()

    while (filled := re.sub(r"<(\w+)>", lambda blank: pick(BLANKS[blank[1]]), text)) != text:
        text = filled
    return re.sub(r"<<(.*?)>>", lambda choice: pick(choice[1]), text)


def block(head, *lines):
    return head + "\n" + indent("\n".join(filter(None, lines)), "    ")


def random_slots(rng, tables):
    """Draws a twist from each table, and returns the text for each slot."""
    slots = defaultdict(list)
    for twist in dict.fromkeys(rng.choice(table.strip().split("\n\n")) for table in tables):
        slot = None
        for line in twist.splitlines():
            name, _, code = line.partition(" | ")
            slot = slot if name == "<same>" else fill(name, rng).strip()
            slots[slot].append(fill(code, rng))
    return defaultdict(str, {slot: "\n".join(lines) for slot, lines in slots.items()})


def random_loops(rng, slots, weights, varies_maths):
    """Returns the code for one group, and the methods that it calls."""
    update, foreach = rng.choice(UPDATES)
    layout = rng.choice(["inline"] * 4 + ["method", "lists", "rows", "foreach", "foreach"])
    if varies_maths:
        update, foreach = "\n".join(["u = grad", *rng.sample(MATHS, 3), "w.sub_(u, alpha=rate)"]), None
    update = fill(update, rng)
    zero, count = rng.choice(COUNTERS)
    buffers = [f'state["{key}"] = torch.zeros_like(p)' for key in "mv" if key == "m" or '"v"' in update]
    pre = [
        "if p.grad is None:\n    continue",
        "state = self.state[p]",
        block('if "step" not in state:', f'state["step"] = {zero}', *buffers, slots["fresh"]),
        'state["step"] += 1',
        f'w, grad, rate, beta, t = {weights}, p.grad, group["lr"], group["beta"], {count}',
        slots["pre"],
    ]
    is_counted = re.search(r"\bi\b", slots["pre"] + "\n" + slots["post"])
    loop = fill(rng.choice(COUNTED_LOOPS if is_counted else LOOPS), rng)
    otherwise = slots["else"] and block("else:", slots["else"])
    methods = [LIVE] if "self.live" in loop else []
    if layout == "method":
        methods.append(block(f"def update(self, {ROW}):", update))
        update = f"self.update({ROW})"
    if layout in ("inline", "method"):
        return [block(loop, *pre, update, slots["post"]), otherwise], methods

    # A position is collected too, or the second loop would only ever see the last one.
    row, lists = (f"{ROW}, i", f"{LISTS}, places") if is_counted else (ROW, LISTS)
    if layout == "rows":
        first = ["rows = []", block(loop, *pre, f"rows.append(({row}))"), otherwise]
        if rng.random() < 0.5:
            return [*first, block(f"for {row} in rows:", update, slots["post"])], methods
        first += ["if not rows:\n    continue", f"{lists} = zip(*rows)"]
    else:
        pairs = list(zip(lists.split(", "), row.split(", ")))
        appends = [f"{name}.append({item})" for name, item in pairs]
        first = [f"{lists} = " + ", ".join(["[]"] * len(pairs)), block(loop, *pre, *appends), otherwise]
    second = f"for {row} in zip({lists}):" if is_counted else rng.choice(SECOND_LOOPS)
    if layout == "foreach" and foreach:
        post = slots["post"] and block(second, slots["post"])
        return [*first, block("if ps:", fill(foreach, rng)), post], methods
    return [*first, block(second, update, slots["post"])], methods


def random_program(seed):
    rng = random.Random(f"program {seed}")
    tables = rng.choices([INDEPENDENT, COUPLED, READING, TENSORS], [10, 7, 1, 3], k=rng.choice([1, 2, 2, 3]))
    takes_closure = rng.random() < 0.2
    slots = random_slots(rng, [CLOSURES] * takes_closure + tables)
    style = rng.choice(["decorator"] * 4 + ["with", "data"])
    weights = "p.data" if style == "data" or rng.random() < 0.1 else "p"
    loops, methods = random_loops(rng, slots, weights, varies_maths=rng.random() < 0.1)
    groups = block("for group in self.param_groups:", slots["group"], *loops, slots["after"])
    if rng.random() < 0.1:
        ending = rng.choice(["finally:", "finally:", "except Exception:"])
        groups = block("try:", groups) + "\n" + block(ending, 'LOG.append(("left", self.steps))')
    body = [slots["start"], groups, slots["end"]]
    if style == "with":
        body = [block("with torch.no_grad():", *body)]
    optimizer = block(
        "class Random(torch.optim.Optimizer):",
        block("def __init__(self, groups, lr):", INIT, slots["init"]),
        *methods,
        slots["method"],
        "@torch.no_grad()" if style == "decorator" else "",
        block("def step(self, closure=None):", "loss = None", "self.steps += 1", *body, "return loss"),
    )
    dtypes = [(torch.float64,)] * 17 + [(torch.float32,), (torch.float64, torch.float32)]
    if READING not in tables:
        dtypes.append((torch.float32, torch.bfloat16))
    source = "\n".join(filter(None, [HEADER, slots["top"], optimizer])) + "\n"
    return Program(seed, source, rng.choice(dtypes), takes_closure)


SHAPES = [(4, 3), (4, 3), (4, 3), (3, 3), (5,), (5,), (37,), (2, 3, 2)]
ODD_SHAPES = [(), (), (0,), (0, 3), (1,), (1, 4), (3, 1)]
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 0.1}


class Training:
    """The script around an optimizer. Two of one program do the same, as they draw from one seed."""

    def __init__(self, program):
        self.program, self.params = program, []
        self.rng = rng = random.Random(f"training {program.seed}")
        self.generator = torch.Generator().manual_seed(program.seed)
        self.has_odd_tensors, self.reuses_grads = rng.random() < 0.2, rng.random() < 0.4
        self.absence = rng.choice([0, 0, 0.15, 0.4])
        self.spoils_grads = bool(re.search("isnan|isfinite|size != size|ZeroDivision", program.source))
        self.lr_type = rng.choice([float] * 9 + [numpy.float64, numpy.float32, self.tensor_lr])
        self.events = [rng.choice(self.EVENTS) for _ in range(rng.choice([0, 1, 1, 2]))]
        self.event_steps = [rng.randrange(2, STEPS - 1) for _ in self.events]

        filename = f"<random step {program.seed}>"
        linecache.cache[filename] = (len(program.source), None, program.source.splitlines(True), filename)
        self.globals = {"__name__": "random_step"}
        exec(compile(program.source, filename, "exec"), self.globals)
        groups = [{"params": self.new_params(rng.randint(4, 7))}]
        if rng.random() < 0.3:
            groups.append({"params": self.new_params(3), "beta": 0.5, "flag": True})
        self.optimizer = self.globals["Random"](groups, self.lr_type(0.125))

    def tensor_lr(self, value):
        return torch.tensor(value, dtype=self.program.dtypes[0])

    def values(self, shape, dtype):
        values = torch.randn(shape, generator=self.generator, dtype=torch.float64).to(dtype)
        if self.has_odd_tensors and values.ndim and self.rng.random() < 0.25:
            transposed = values.transpose(0, -1).contiguous().transpose(0, -1)
            return self.rng.choice([transposed, torch.stack([values, values], -1)[..., 0]])
        return values

    def new_params(self, count):
        for _ in range(count):
            shape = self.rng.choice(SHAPES + ODD_SHAPES * self.has_odd_tensors)
            param = torch.nn.Parameter(self.values(shape, self.rng.choice(self.program.dtypes)))
            param.depth = self.rng.randrange(4)
            param.label = f"{len(self.params)}.{self.rng.choice(['weight', 'bias'])}"
            if self.rng.random() < 0.3:
                param.marked = self.rng.random() < 0.7
            self.params.append(param)
        return self.params[-count:]

    def alike(self):
        """Returns two parameters that could share a tensor, or else one of them twice."""
        pairs = itertools.permutations(self.params, 2)
        pairs = [(a, b) for a, b in pairs if (a.shape, a.dtype) == (b.shape, b.dtype)]
        return self.rng.choice(pairs or [self.params[:1] * 2])

    def add_group(self):
        self.optimizer.add_param_group({"params": self.new_params(2), "lr": self.lr_type(0.0625)})

    def reload(self):
        self.optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))

    def replace_data(self):
        param = self.rng.choice(self.params)
        param.data = self.values(param.shape, param.dtype)

    def tie_weights(self):
        a, b = self.alike()
        a.data = b.data

    def list_twice(self):
        self.rng.choice(self.optimizer.param_groups)["params"].append(self.rng.choice(self.params))

    def reorder(self):
        self.rng.shuffle(self.optimizer.param_groups[0]["params"])

    def share_state(self):
        a, b = self.alike()
        self.optimizer.state[a] = self.optimizer.state[b]

    def share_entry(self):
        a, b = (self.optimizer.state[param] for param in self.alike())
        key = self.rng.choice(["m", "m", "step"])
        if key in a and key in b:
            a[key] = b[key]

    def share_grad(self):
        a, b = self.alike()
        a.grad = self.rng.choice([b.grad, b.detach()])

    def edit_state(self):
        state = self.optimizer.state[self.rng.choice(self.params)]
        if "step" in state and self.rng.random() < 0.5:
            state["step"] += 3
        else:
            state.clear()

    def edit_attributes(self):
        param = self.rng.choice(self.params)
        param.depth, param.marked = 3 - param.depth, not getattr(param, "marked", False)
        self.optimizer.favourite = param
        self.optimizer.chosen ^= {param}

    def drop_grads(self):
        self.optimizer.zero_grad()

    EVENTS = (
        *(add_group, reload, reload, replace_data, tie_weights, list_twice, reorder, share_state),
        *(share_entry, share_grad, edit_state, edit_attributes, edit_attributes, drop_grads),
    )

    def set_lr(self):
        group, value = self.rng.choice(self.optimizer.param_groups), self.rng.choice([0.03, 0.07, 0.15, 0.2])
        if torch.is_tensor(group["lr"]) and self.rng.random() < 0.5:
            group["lr"].fill_(value)
        else:
            group["lr"] = self.lr_type(value)

    def set_grads(self):
        for param in self.params:
            grad = self.values(param.shape, param.dtype)
            if self.spoils_grads and self.rng.random() < 0.06:
                grad.fill_(self.rng.choice([0.0, float("nan")]))
            if self.rng.random() < self.absence:
                param.grad = None
            elif self.reuses_grads and param.grad is not None:
                param.grad.copy_(grad)
            else:
                param.grad = grad

    def closure(self):
        """The gradients depend on the weights, so that a call at the wrong moment shows."""
        self.globals["LOG"].append("closure")
        self.optimizer.zero_grad()
        live = [p for p in self.params if self.rng.random() >= self.absence] or self.params
        loss = sum((p - self.values(p.shape, p.dtype)).square().sum() for p in live) / 2
        loss.backward()
        if self.rng.random() < 0.2:
            self.set_lr()
        return loss

    def before(self, step):
        """Changes what a script may change between steps, and returns the step's arguments."""
        self.set_grads()
        if self.rng.random() < 0.5:
            self.set_lr()
        if step > 1 and self.rng.random() < 0.3:
            self.optimizer.switch = not self.optimizer.switch
        if self.rng.random() < 0.2:
            group = self.rng.choice(self.optimizer.param_groups)
            group["flag"] = not group["flag"]
        for event, its_step in zip(self.events, self.event_steps):
            if step == its_step:
                event(self)
        return (self.closure,) if self.program.takes_closure and self.rng.random() < 0.9 else ()


def public(thing):
    return {name: value for name, value in vars(thing).items() if name[0] != "_" and name != "step"}


class Snapshot:
    """Everything that can be reached from some roots, as a flat list of paths and facts."""

    def __init__(self, params):
        self.facts, self.tensors = [], []
        # Addresses differ between the twins, so parameters go by their labels.
        self.labels = {id(param): param.label for param in params}
        # These keep each object alive, so that its id is not used again.
        self.objects, self.storages = {}, {}

    def name(self, key):
        if isinstance(key, int) and key in self.labels:
            return f"id({self.labels[key]})"
        return self.labels.get(id(key)) or repr(key)

    def add(self, path, value):
        self.facts.append((f"the type of {path}", type(value).__name__))
        if isinstance(value, float | numpy.floating):
            self.facts.append((path, torch.tensor(float(value), dtype=torch.float64)))
        elif value is None or isinstance(value, int | str | bytes | numpy.generic | itertools.count):
            self.facts.append((path, self.name(value)))
        elif isinstance(value, tuple):  # Whether equal tuples are one object is up to the interpreter.
            self.add_contents(path, value)
        else:
            first, _ = self.objects.setdefault(id(value), (path, value))
            self.facts.append((f"the first name of {path}", first))
            if first == path:
                self.add_contents(path, value)

    def add_contents(self, path, value):
        if torch.is_tensor(value):
            self.add_tensor(path, value)
        elif isinstance(value, dict):
            self.facts.append((f"the keys of {path}", [self.name(key) for key in value]))
            for key, item in value.items():
                self.add(f"{path}[{self.name(key)}]", item)
        elif isinstance(value, list | tuple | deque):
            self.facts.append((f"the length of {path}", len(value)))
            for index, item in enumerate(value):
                self.add(f"{path}[{index}]", item)
        elif isinstance(value, set):
            self.facts.append((path, sorted(map(self.name, value))))
        elif isinstance(value, random.Random):
            self.facts.append((path, hash(value.getstate()[1])))
        elif isinstance(value, numpy.random.RandomState):
            self.facts.append((path, numpy_state(value)))
        elif isinstance(value, torch.Generator):
            self.facts.append((path, hash(value.get_state().numpy().tobytes())))
        elif isinstance(value, FunctionType):
            self.add(f"{path}.__defaults__", value.__defaults__)
        elif hasattr(value, "__next__"):
            self.facts.append((f"what is left of {path}", operator.length_hint(value)))
        elif hasattr(value, "__dict__"):
            self.add(f"vars({path})", public(value))

    def add_tensor(self, path, tensor):
        self.tensors.append(tensor)
        self.facts.append((f"the form of {path}", (tensor.dtype, tensor.shape, tensor.requires_grad)))
        if tensor.numel():
            storage = tensor.untyped_storage()
            first, _ = self.storages.setdefault(storage.data_ptr(), (path, storage))
            strides = [stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1]
            self.facts.append((f"the memory of {path}", (first, tensor.storage_offset(), strides)))
            self.facts.append((path, tensor.detach().to(torch.float64, copy=True)))
        if id(tensor) in self.labels:
            self.add(f"{path}.grad", tensor.grad)
            self.add(f"vars({path})", public(tensor))


def numpy_state(generator):
    _, words, *rest = generator.get_state()
    return hash((words.tobytes(), *rest))


def observe(step, arguments):
    """Takes a step, and returns what its caller sees."""
    returned = raised = None
    with warnings.catch_warnings(record=True) as caught, redirect_stdout(io.StringIO()) as output:
        warnings.simplefilter("always")
        try:
            returned = step(*arguments)
        except Exception as error:
            raised = f"{type(error).__name__}: {error}"
    # Torch gives some of its own warnings once in a process, so only the program's are compared.
    notices = [str(warning.message) for warning in caught if warning.category.__name__ == "Notice"]
    return {"raised": raised, "returned": returned, "printed": output.getvalue(), "warned": notices}


def run(program, stepper):
    """Returns the facts after each step. `stepper(optimizer)` gives the function that takes one."""
    training = Training(program)
    optimizer, params = training.optimizer, training.params
    step = stepper(optimizer)
    random.seed(program.seed)
    numpy.random.seed(program.seed)
    torch.default_generator.manual_seed(program.seed)
    history, held = [], []
    for index in range(STEPS):
        arguments = training.before(index)
        versions = [param._version for param in params]
        with torch.enable_grad():
            roots = observe(step, arguments)
            roots["grad mode"] = torch.is_grad_enabled()
        roots |= {
            "params": params,
            "optimizer": public(optimizer),
            "globals": {name: value for name, value in training.globals.items() if name.isupper()},
            "version moved": [param._version != version for param, version in zip(params, versions)],
            "Python's generator": hash(random.getstate()[1]),
            "NumPy's generator": numpy_state(numpy.random),
            "torch's generator": torch.default_generator,
        }
        snapshot = Snapshot(params)
        for name, value in roots.items():
            snapshot.add(name, value)
        current = snapshot.tensors + [param.detach() for param in params]
        snapshot.add("held from the last step", held)
        history.append(snapshot.facts)
        # Holding on to tensors shows a write to one that eager replaces. Only half of the runs do so,
        # because a stepper may take another path for a tensor that nothing else refers to.
        held = current if program.seed % 2 else []
        del roots, snapshot, current, value
    return history


def agree(ours, eager, tolerance):
    if not (torch.is_tensor(ours) and torch.is_tensor(eager)):
        return type(ours) is type(eager) and ours == eager
    scale = max(1.0, eager.nan_to_num(0, 0, 0).abs().max().item())
    return torch.allclose(ours, eager, rtol=0, atol=tolerance * scale, equal_nan=True)


def as_written(optimizer):
    return optimizer.step


def difference(program, stepper):
    """Describes the first way in which the stepper departs from eager, or returns None."""
    tolerance = max(TOLERANCES[dtype] for dtype in program.dtypes)
    for step, sides in enumerate(zip(run(program, as_written), run(program, stepper)), 1):
        # Lengths and keys come before contents, so the two lists stay in line up to the first difference.
        for (path, eager), (_, ours) in zip(*sides):
            if not agree(ours, eager, tolerance):
                eager, ours = (side.tolist() if torch.is_tensor(side) else side for side in (eager, ours))
                raised = dict(sides[1])["raised"]
                return (
                    f"seed {program.seed}, step {step}: {path}\n  eager: {eager}\n  ours:  {ours}"
                    + f"\n  ours raised {raised}" * (raised != "None")
                )
    return None


class Compiled:
    """A stepper that compiles, and counts the steps and the launches of each route."""

    def __init__(self):
        self.steps, self.launches = Counter(), Counter()

    def __call__(self, optimizer):
        oc.compile(optimizer, backend="cpp")
        calls = itertools.count(1)

        def step(*arguments):
            # The profiler is slow, so it watches only the last step.
            with count_launches() if next(calls) == STEPS else nullcontext() as launches:
                result = optimizer.step(*arguments)
            route = optimizer._stepper.tracer.account.route
            self.steps[route] += 1
            self.launches[route] += launches.kernels if launches else 0
            return result

        return step


def main():
    parser = argparse.ArgumentParser(description="Compares compiled random optimizers with eager.")
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--source", action="store_true", help="print the programs that fail")
    options = parser.parse_args()
    torch.set_num_threads(1)
    compiled, failures = Compiled(), 0
    for seed in range(options.start, options.stop):
        program = random_program(seed)
        try:
            found = difference(program, compiled)
        except Exception as error:  # A step can leave things so broken that the script around it fails.
            found = f"seed {seed}, outside the step: {error!r}"
        if found:
            failures += 1
            print(found + f"\n{program.source}" * options.source, flush=True)
    print(f"{failures} of {options.stop - options.start} seeds failed")
    for route, count in compiled.steps.most_common():
        print(f"{route.value}: {count} steps, and {compiled.launches[route]} launches in last steps")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
