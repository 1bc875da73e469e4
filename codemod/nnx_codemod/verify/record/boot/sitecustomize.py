"""Starts the recorder, or the watcher of training steps, in every Python process of a command.

The interpreter may be another one than nnx-codemod's, so the package is loaded by its location.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start(name: str) -> None:
    if "nnx_codemod" not in sys.modules:
        package = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
        spec = importlib.machinery.ModuleSpec("nnx_codemod", None, is_package=True)
        spec.submodule_search_locations = [package]
        found = importlib.util.find_spec("nnx_codemod")
        if found is None or package not in (found.submodule_search_locations or ()):
            sys.modules["nnx_codemod"] = importlib.util.module_from_spec(spec)
    if name == "flax.linen":
        from nnx_codemod.verify.record.recorder import record_to_spool

        record_to_spool(os.environ["NNX_CODEMOD_ROOT"], os.environ["NNX_CODEMOD_SPOOL"])
    else:
        importlib.import_module("nnx_codemod.verify.training.watch").after_import(name)


class _AfterImport:
    def __init__(self, name: str):
        self.name = name

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != self.name:
            return None
        sys.meta_path.remove(self)  # type: ignore[arg-type]
        spec = importlib.util.find_spec(name)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_record(module: object) -> None:
            execute(module)  # type: ignore[arg-type]
            try:
                _start(name)
            except Exception as error:  # The user's program must go on.
                print(f"nnx-codemod: cannot record this process: {error!r}", file=sys.stderr)

        spec.loader.exec_module = execute_and_record  # type: ignore[method-assign]
        return spec


def _run_shadowed_sitecustomize() -> None:
    others = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if "NNX_CODEMOD_SPOOL" in os.environ:
    sys.meta_path.insert(0, _AfterImport("flax.linen"))  # type: ignore[arg-type]
if "NNX_CODEMOD_STEPS" in os.environ:
    sys.meta_path[:0] = map(_AfterImport, ("jax", "optax", "flax"))  # type: ignore[arg-type]
_run_shadowed_sitecustomize()
