"""Removes the wrapper that an earlier run put round a child which is now converted too."""

from __future__ import annotations

import ast
import re

from nnx_codemod.discover.lifted_methods import jitted_call
from nnx_codemod.emit.output import FileOutput
from nnx_codemod.interpret.trace.summary import Summary
from nnx_codemod.project.nodes import descendants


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

    def construction() -> str:
        arguments = [edits.text_of(argument) for argument in (*call.args, *call.keywords)]
        arguments += [
            f"{name}={edits.text_of(value)}" for name, value in (*sizes.items(), ("rngs", options["rngs"]))
        ]
        return f"{file.source(node)}({', '.join(arguments)})"

    edits.replace(wrapper, construction)
    statement = file.statement_of(wrapper)
    if not file.comments_between(*file.span(statement)):
        # Laid out afresh, as it would have been without the wrapper.
        indent, formatter = file.indent(statement), output.formatter

        def laid_out() -> str:
            code = re.sub(r",\n\s*([)\]}])", r"\1", edits.text_of(statement))
            return formatter.indented(
                formatter.statement(formatter.dedented(code, indent), indent), indent
            ).lstrip()

        edits.replace(statement, laid_out)
    return True
