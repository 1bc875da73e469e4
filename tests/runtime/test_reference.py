"""The examples in the runtime's reference run."""

import re
from pathlib import Path


def test_examples():
    text = (Path(__file__).parents[2] / "docs" / "runtime.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    exec("\n".join(examples), {"__name__": __name__})
