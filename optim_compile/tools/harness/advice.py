"""The cause of each known fault in plain words, and the rewrite that removes it."""

import re
from typing import NamedTuple

from .findings import Finding, Location


class _Advice(NamedTuple):
    detail: str  # This pattern must match the compiler's words.
    line: str  # This one must match the source line.
    cause: str
    rewrite: str | None


EVER_CHANGING = "at nearly every step"  # These are the words with which `compile` gives up on tracing.

_IN_A_HOOK = "a hook from `register_step_post_hook`, which runs after the step"
_NUMPY = r"\b(np|numpy)\.|\.numpy\("
_NUMPY_ON_TENSORS = (
    "NumPy works on a copy or view of the tensor, outside any kernel.",
    "Use the torch function of the same name on the tensor itself, such as `torch.sign(x)`.",
)
_DATA_DEPENDENT_SHAPE = (
    "The shape of the result depends on a tensor's values.",
    "Keep the shape, and mask instead: `torch.where(mask, x, 0).sum()` for `x[mask].sum()`.",
)
_TO_PYTHON = (
    "A tensor's value is turned into a Python value in the middle of the update.",
    "Leave out `.item()`, `.tolist()` or `float()` and compute with the 0-d tensor: "
    "`p.sub_(x * scale)` for `alpha=scale`.",
)

_BRANCH = (
    r"\b(if|elif|while|assert|and|or|not)\b|(?<!\.)\b(min|max)\(",
    "Python branches on a tensor's value, which is not known while the step is traced.",
    "Keep the condition a tensor, compute both sides, and choose with `torch.where(condition, a, b)`. "
    "For a bound, use `x.clamp(min=..., max=...)`.",
)

_BREAKS = [
    _Advice(
        r"`print`|logging\.|_warnings\.warn",
        "",
        "Printing, logging or warning is a side effect that a graph cannot hold.",
        f"Move it into {_IN_A_HOOK}. For Dynamo alone, `if not torch.compiler.is_compiling():` is enough.",
    ),
    _Advice(
        r"(?i)data.dependent (branching|expression|operator|assert)|data.dependent jump",
        *_BRANCH,
    ),
    _Advice(r"(?i)dynamic shape|nonzero|masked_select|unique", "", *_DATA_DEPENDENT_SHAPE),
    _Advice(r"(?i)data.dependent|tolist", "", *_TO_PYTHON),
    _Advice(
        r"graph_break\(\)",
        r"\bstep\b",
        "It calls a `torch.optim` step, which breaks the graph on purpose.",
        "`optim_compile.compile` runs that step as a kernel anyway. For one graph, keep the stock `step`, "
        f"and move your own work into {_IN_A_HOOK}.",
    ),
    _Advice(
        "",
        r"\b(np|numpy)\.random",
        "NumPy's random numbers cannot be traced.",
        "Use Python's `random` for a number.",
    ),
    _Advice("", _NUMPY, *_NUMPY_ON_TENSORS),
    _Advice(
        r"BUILD_STRING|(?i:format)",
        "",
        "A number that changes is formatted into a string.",
        f"Store the number itself, or build the string in {_IN_A_HOOK}.",
    ),
    _Advice(
        "marked as skipped",
        r"\.zero_grad\(",
        "Torch keeps Dynamo out of `zero_grad`.",
        "Set `p.grad = None` in the step's own loop.",
    ),
    _Advice(
        r"marked as skipped|time function|builtin",
        "",
        "It calls a function that Dynamo cannot look into, such as a clock, a file or a C extension.",
        f"Move the call into {_IN_A_HOOK}.",
    ),
    _Advice(
        "Observed exception",
        "",
        "This line raises while it is traced, even if the step would catch that.",
        "Test for the case first: `a / b if b else 0` for a `ZeroDivisionError`.",
    ),
    _Advice(
        "", "", "Dynamo cannot trace this.", f"If the update does not need it, move it into {_IN_A_HOOK}."
    ),
]

_RECOMPILES = [
    _Advice(
        "selects a kernel",
        "",
        "The rule takes this setting as a flag, so each value needs a kernel of its own.",
        "List it under the rule's `scalars`, which arrive at run time.",
    ),
    _Advice(
        r"\bvalue: (\S+\.)?state$",
        "",
        "Parameters get their first gradient at different steps, and each new set of states is traced anew.",
        "Create all state in the constructor, or use `optim_compile.compile`, which takes any subset.",
    ),
    _Advice(
        r"^len\(",
        "",
        "This container changes length from step to step, and each length is traced anew.",
        "Keep a running sum or average in one tensor, in place of the history.",
    ),
    _Advice(
        "",
        _NUMPY,
        "NumPy needs the number itself, so each value is traced anew.",
        "Use `math` or Python's operators, such as `math.sqrt(step)`.",
    ),
    _Advice(
        r"\.grad\b",
        "",
        "Which parameters have a gradient, or its layout, changes from step to step.",
        "Use `zero_grad(set_to_none=False)`, or `optim_compile.compile`, which takes any subset.",
    ),
    _Advice(
        "",
        "",
        "This line needs the number itself, as an index, a key or a count, so each value is traced anew.",
        "Compute the result from it with arithmetic. Or look it up outside the step, in a scheduler or a "
        "hook from `register_step_pre_hook`, and hand it over in the parameter group.",
    ),
]

# These say why no trace can stand in for a step.
_REFUSALS = [
    _Advice("reads a tensor's (value|memory)", _NUMPY, *_NUMPY_ON_TENSORS),
    _Advice("reads a tensor's value", *_BRANCH),
    _Advice("reads a tensor's (value|memory with `tolist`)", "", *_TO_PYTHON),
    _Advice(r"`(index|nonzero|masked_select|unique\w*)` does depends on", "", *_DATA_DEPENDENT_SHAPE),
    _Advice(
        "sets `data`",
        "",
        "Assigning to `.data` gives the tensor new memory, which a kernel cannot do.",
        "Write in place: `p.copy_(new)`.",
    ),
    _Advice(
        r"draws random numbers|calls `(rand\w*|shuffle|choice|sample|uniform|gauss|normal)`",
        "",
        "Random numbers must be drawn one call at a time, in eager's order.",
        "Draw them in a hook from `register_step_pre_hook`, and hand them over in the state or the group.",
    ),
    _Advice(
        "calls `.*`, which a trace|sets a global",
        "",
        "This may have an effect that a trace cannot repeat, as printing or reading a clock has.",
        f"Move it into {_IN_A_HOOK}.",
    ),
    _Advice("imports a module", "", "An import may run any code.", "Import it at the top of the file."),
    _Advice(
        "depends on another|changes something that all iterations share|last iteration|combines values of",
        "",
        "The loop carries a value from one parameter to the next, so one trace cannot serve them all.",
        "Change shared values before or after the loop. To total something, add up 0-d tensors in one loop, "
        "and use the total in a second.",
    ),
    _Advice(
        "singles out one|parameter's position|each in its own way",
        "",
        "The step tells parameters apart by position or identity, so one trace cannot serve them all.",
        "Put those that differ into a parameter group of their own, with a setting that says so.",
    ),
    _Advice(
        "state of all parameters at once",
        "",
        "A trace reaches state only through the parameter that its loop is at.",
        'Loop over `group["params"]`, and take `self.state[p]`.',
    ),
    _Advice(
        "closure",
        "",
        "A trace can take over only after one call of the closure, ahead of any other work.",
        "Call the closure first and once, or compute the gradients before `step()`.",
    ),
    _Advice(
        "autograd records",
        "",
        "A kernel cannot be differentiated.",
        "Decorate `step` with `@torch.no_grad()`.",
    ),
    _Advice(
        EVER_CHANGING,
        "",
        "A trace serves one path through the step, with the same keys and lengths. These keep changing.",
        "Compute with a number that changes, instead of using it as a key. Keep a running sum in place of a "
        "history. Dynamo's recompiles may name the value.",
    ),
]

# These say why an op, or a parameter's whole update, is left to torch.
_OBSTACLES = [
    _Advice(
        r"^`(dot|vdot)`",
        "",
        "A kernel follows each tensor in its own shape, and this needs it flat.",
        "Work on the tensor as it is: `(a * b).sum()` for the product of two flattened tensors.",
    ),
    _Advice(
        r"^`(sum|mean|norm|amax|amin|linalg_vector_norm|var|std)`",
        "",
        "A kernel reduces a whole tensor, or along one of its last two dimensions.",
        "Reduce everything, or along `dim=-1` or `dim=-2` with `keepdim=True`.",
    ),
    _Advice(
        r"^`.*not elementwise",
        "",
        "A kernel holds elementwise ops and reductions, and this is neither.",
        None,
    ),
    _Advice(
        "dense layout",
        "",
        "A kernel walks a parameter, its gradient and its state as flat arrays, and these are not alike.",
        "Give the parameter memory of its own, `p.data = p.data.contiguous()`, before the first step.",
    ),
    _Advice(
        "shares? memory",
        "",
        "Two tensors of the step overlap, so the order of their updates matters.",
        "List each parameter once, and `clone()` state that starts as another tensor.",
    ),
]


def _finding(table: list[_Advice], detail: str, location: Location | None, evidence: str = "") -> Finding:
    line = location.text.partition("#")[0] if location else ""
    for entry in table:
        if re.search(entry.detail, detail + evidence) and re.search(entry.line, line):
            return Finding(location, entry.cause, entry.rewrite, detail)
    return Finding(location, f"{detail[0].upper()}{detail[1:]}.", None, detail)


def on_break(kind: str, explanation: str, location: Location | None) -> Finding:
    return _finding(_BREAKS, f"Dynamo: {kind}", location, f"\n{explanation}")


def on_recompile(guard: str, value: str, location: Location | None) -> Finding:
    return _finding(_RECOMPILES, guard, location, f"\nvalue: {value}")


def on_fallback(reason: str, location: Location | None) -> Finding:
    return _finding(_REFUSALS + _OBSTACLES, reason, location)
