"""Every Python example in the docs runs."""

import re
from pathlib import Path

import pytest

from optim_compile.pytest_plugin import KernelCounts

ROOT = Path(__file__).parents[1]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
]


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code, tmp_path):
    namespace = {"__name__": "example"}
    exec(code, namespace)
    fixtures = {"kernel_counts": KernelCounts(tmp_path / "counts.json", "example", update=True)}
    for test in (value for name, value in namespace.items() if name.startswith("test_")):
        test(*(fixtures[name] for name in test.__code__.co_varnames[: test.__code__.co_argcount]))
