import re
from pathlib import Path


def test_documentation_examples_produce_gradients():
    page = (Path(__file__).parents[2] / "docs/losses.md").read_text()
    namespace = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace)
    assert namespace["model"].weight.grad.any()
    assert namespace["gradients"]["weight"].shape == (2, 6, 16)
    assert namespace["joiner"].weight.grad.any()
