"""NumPy arrays from `setup`. NNX traces an array attribute, which a method that needs its values cannot bear."""

import ast

from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.project.file import File
from nnx_codemod.project.nodes import descendants

_NUMPY_SCALARS = (".prod", ".sqrt", ".log", ".log2", ".ceil", ".floor", ".sum", ".max", ".min", ".dtype")


def numpy_values_needed(cls: ModuleClass) -> dict[str, tuple[ast.Attribute, File]]:
    """Each such attribute, with a place that needs its values."""
    found: dict[str, tuple[ast.Attribute, File]] = {}
    setups = [
        (member.own_methods["setup"], member.file) for member in cls.lineage if "setup" in member.own_methods
    ]
    arrays = {
        target.attr
        for setup, file in setups
        for node in descendants(setup)
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call)
        if cls.index.external_name(node.value.func, file).startswith("numpy.")
        if not cls.index.external_name(node.value.func, file).endswith(_NUMPY_SCALARS)
        for target in node.targets
        if isinstance(target, ast.Attribute)
    }
    for member in cls.lineage if arrays else ():
        for method in (method for name, method in member.own_methods.items() if name != "setup"):
            for node in descendants(method):
                if isinstance(node, ast.Attribute) and node.attr in arrays and _needs_its_value(member, node):
                    found.setdefault(node.attr, (node, member.file))
    return found


def _needs_its_value(cls: ModuleClass, node: ast.AST) -> bool:
    for parent in cls.file.ancestors(node):
        if isinstance(parent, ast.Attribute) and parent.attr in ("shape", "ndim", "size", "dtype"):
            return False
        if isinstance(parent, ast.Slice) or node is getattr(parent, "test", None):
            return not (isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot))
        if isinstance(parent, ast.Call) and parent.func is not node:
            name = cls.index.external_name(parent.func, cls.file)
            is_layout = name.endswith(("split", "reshape", "repeat")) and parent.args[:1] != [node]
            return (
                is_layout or name in ("int", "float", "bool", "range") or name.startswith(("numpy.", "math."))
            )
        if isinstance(parent, ast.stmt) or getattr(parent, "attr", "") in ("item", "tolist"):
            return not isinstance(parent, ast.stmt)
        node = parent
    return False
