"""Every Python example in the docs runs."""

import re
from pathlib import Path

import pytest

from optim_compile.pytest_plugin import KernelCounts
from optim_compile.tools.harness import counts

ROOT = Path(__file__).parents[1]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
]
# The file that a reader would commit beside the examples that use the `kernel_counts` fixture.
KERNEL_COUNTS = {"test_launches": {"cpp": 1}}


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code, tmp_path):
    namespace = {"__name__": "example"}
    exec(code, namespace)
    counts.write(table := tmp_path / "counts.json", KERNEL_COUNTS)
    for test in (value for name, value in namespace.items() if name.startswith("test_")):
        fixtures = {"kernel_counts": KernelCounts(table, test.__name__, update=False)}
        test(*(fixtures[name] for name in test.__code__.co_varnames[: test.__code__.co_argcount]))
