"""Removes the wrapper that an earlier run put round a child which is now converted too."""

from __future__ import annotations

import ast

from nnx_codemod.design.edits.lowering import Lowering, listed
from nnx_codemod.design.edits.output import FileOutput
from nnx_codemod.discover.lifted_methods import jitted_call
from nnx_codemod.interpret.trace.sites import Source
from nnx_codemod.interpret.trace.summary import Summary
from nnx_codemod.project.nodes import descendants
from nnx_codemod.symbolic.symbols import text


def unwrap(node: ast.expr, summary: Summary, output: FileOutput) -> bool:
    """Turn `LinenToNNX(Child(...), sizes={...}, rngs=rngs)` into `Child(...)`, if `node` is such a `Child`."""
    file, edits = output.file, output.edits
    call = file.parent(node)
    wrapper = file.parent(call) if isinstance(call, ast.Call) and call.func is node else None
    if not isinstance(call, ast.Call) or not isinstance(wrapper, ast.Call) or wrapper.args != [call]:
        return False
    if output.index.external_name(wrapper.func, file) != "nnx_runtime.LinenToNNX":
        return False
    options = {keyword.arg: keyword.value for keyword in wrapper.keywords}
    given = options.get("sizes", ast.Dict([], []))
    sizes = (
        {str(getattr(key, "value", "")): size for key, size in zip(given.keys, given.values)}
        if isinstance(given, ast.Dict)
        else None
    )
    required = {size.name for size in summary.sizes if not size.is_optional}
    if sizes is None or "rngs" not in options or summary.module_fields or summary.factories or summary.layer:
        return False
    if summary.cls.takes_name and "needs_path" in options:
        return False  # it gets its name from the wrapper
    if jitted_call(summary.cls) is not None:
        return False  # only the adapter gives it the keys that `nn.jit` did
    if not (
        set(sizes) == {size.name for size in summary.sizes}
        or ("sizes" in options and required <= set(sizes) <= {size.name for size in summary.sizes})
    ):
        return False
    owner = next((outer for outer in file.ancestors(wrapper) if isinstance(outer, ast.ClassDef)), file.tree)
    if "sizes" not in options and any(
        getattr(part, "attr", "") in ("with_fields", "apply", "variables") for part in descendants(owner)
    ):
        return False  # the class may rely on the wrapper

    arguments = [*map(Source, (*call.args, *call.keywords))]
    added = (text(f"{name}=", Source(value)) for name, value in (*sizes.items(), ("rngs", options["rngs"])))
    code = text(file.source(node), "(", listed([*arguments, *added]), ")")
    edits.replace(wrapper, Lowering(output, file.statement_of(wrapper))(code))
    edits.reflowed.add(file.statement_of(wrapper))  # as it would have been without the wrapper
    output.causes.setdefault(summary.cls, node.lineno)
    return True
