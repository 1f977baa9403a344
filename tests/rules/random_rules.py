"""Writes a random rule as Python source."""

import random

BUFFERS, COUNTERS = ("a", "b"), ("step", "c", "d")

# A capital in braces stands for a random expression: a Tensor, a Mask, a Float, an Integer or a Bool.
# K is a constant that nothing equals by design, and D one that every dtype holds exactly.
# These round once for each op, so that bfloat16 can be held to the last bit.
SINGLE_OPS = {
    "T": [
        "({T} + {T})", "({T} - {T})", "({T} * {T})", "({T} / ({T}.abs() + 1))", "(-{T})", "({D} - {T})",
        "({T} * {F})", "({F} * {T})", "({T} + {I})", "({T} * {B})", "{T}.clone()", "{T}.clamp(-1, 0.5)",
        "oc.where({B}, {T}, {T})", "oc.where({B}, {F}, {T})", "oc.where({I}, {T}, {D})",
        "oc.where({M}, {T}, {T})", "({T} * ({B} + {B}))", "({T} - {F})", "{T}.abs()",
        "oc.where({M}, {T}, {F})", "oc.at_least({T}, {F})", "oc.at_most({T}, {T})", "{M}.to(grad.dtype)",
        "{T}.masked_fill({M}, {F})", "{T}.to(param.dtype)", "({T} - {T}.amax(-1, keepdim=True))",
    ],
    "M": ["({T} > {K})", "({M} & {M})", "({M} | {B})", "({B} & {M})", "(~{M})"],
    "F": [
        "({I} / 4)", "({D} * {B})", "(-{F})", "abs({F})", "oc.where({B}, {F}, {D})", "oc.at_least({F}, {D})",
        "oc.at_most({D}, {F})", "(0.5 ** ({B} + {B}))", "({F} % 0.75)", "({F} // -0.25 / 8)",
    ],
    "I": [
        "({B} + {B})", "({B} - {B})", "(-{B})", "(+{B})", "({B} * {B})", "({I} + {B})", "(2 - {I})",
        "({I} % 3)", "({I} % -2)", "({I} // 2)", "(5 % (abs({I}) + 1))", "(2 ** ({I} % 3))",
        "(~({B} + {B}))", "sum([{B}, {B}, {B}])",
    ],
    "B": [
        "({I} > 1)", "({I} == {I})", "({I} != 0)", "(2 <= {I})", "({F} < {K})", "({B} & {B})", "({B} | {B})",
        "({B} ^ {B})", "(True & {B})", "({B} == {B})", "({B} > {B})", "(49 / (48 + abs({I})) == 1)",
        "(3 ** ({I} % 3) == 9)",
    ],
}  # fmt: skip
ROUNDED_OPS = {
    "T": [
        "{T}.add({T}, alpha={F})", "{T}.sub({T}, alpha={I})", "{T}.lerp({T}, {F})", "{T}.sin()",
        "{T}.addcmul({T}, {T}, value={F})", "({T}.abs() + 1).sqrt()", "({T} - {T}.mean())",
        "({T} * {T}.mean(-2, keepdim=True))", "({T} * (1 / (1 + oc.mean_square({T}))))",
        "({T} * ((oc.mean_square({T}) > 0.613) + (oc.mean_square({T}) > 0.271)))",
    ],
    "R": ["({F} * {K})", "({K} ** {I})", "oc.where({B}, {K}, {K})", "({K} / (1 + abs({F})))", "({K} * {B})"],
}  # fmt: skip
STATEMENTS = [
    "{S} = {T}", "{S} = {V}", "{S} = {F}", "{S}, {S} = {V}, {V}", "state.a, state.b = state.b, state.a",
    "{S} = oc.where(state.is_new, {V}, {V})", "{L} = {T}", "{L} = {W}", "{L} = oc.where({B}, {V}, {V})",
    "{W} += {T}", "{W} -= {T}", "{W} *= {F}", "{W}.copy_({T})", "{W}.mul_({D}).add_({T})",
    "state.c = {I}", "state.d += {B}", "state.c, state.d = state.d, state.c", "earlier = state.step",
    "state.step += 1", "h.beta *= 0.5", "{W}.clamp_(-2, 2)",
]  # fmt: skip
ROUNDED_STATEMENTS = ["{W}.lerp_({T}, {R})", "{W}.add_({T}, alpha={R})", "{W}.addcmul_({T}, {T}, value={R})"]


class _Writer:
    def __init__(self, seed, is_exact):
        self.random, self.depth = random.Random(seed), 0
        extra = {} if is_exact else ROUNDED_OPS
        self.ops = {kind: SINGLE_OPS.get(kind, []) + extra.get(kind, []) for kind in (*SINGLE_OPS, "R")}
        self.statements = STATEMENTS + ([] if is_exact else ROUNDED_STATEMENTS)
        stored, local = [f"state.{key}" for key in BUFFERS], ["x", "y"]
        self.leaves = {
            "S": stored,
            "L": local,
            "W": ["param", *stored, *local],
            **dict.fromkeys("VT", ("param", "grad", *stored, *local)),
            "M": ["(grad > 0.113)", "(x > -0.371)"],
            "F": ["h.lr", "h.beta", "0.5"],
            "R": ["0.3"],
            "I": ["earlier", *(f"state.{key}" for key in COUNTERS)],
            "B": ["state.is_new", "(state.step > 2)", "(h.lr > 0.3)", "h.flag"],
            "K": ["0.137", "0.411", "0.873"],
            "D": ["0.25", "-0.5", "1.5", "2"],
        }

    def __getitem__(self, kind):
        if not self.ops.get(kind) or self.random.random() < self.depth / 3:
            return self.random.choice(self.leaves[kind])
        self.depth += 1
        text = self.random.choice(self.ops[kind]).format_map(self)
        self.depth -= 1
        return text

    def statement(self):
        return self.random.choice(self.statements).format_map(self)


def random_source(seed, is_exact):
    """Defines `update` and `total`. The rule's scalars are `lr` and `beta`, and it has one flag."""
    writer = _Writer(seed, is_exact)
    start = "x, y, earlier = grad.clone(), param * 0.5, state.step"
    update = [
        *(start, "state.step += 1"),
        *(writer.statement() for _ in range(writer.random.randint(3, 8))),
        "param.sub_(x * 0.25).add_(y * 0.125).sub_(state.a * (0.125 * (h.total % 4)))",
    ]
    total = [start, "return {I} // 1".format_map(writer)]
    functions = {"update": update, "total": total}
    return "".join(
        f"def {name}(param, grad, state, h):\n" + "".join(f"    {line}\n" for line in lines)
        for name, lines in functions.items()
    )
