"""Source in, and each phase's result out."""

import ast
import dataclasses

import pytest

from nnx_codemod.design.edits.edits import sketch
from nnx_codemod.interpret.trace.input_facts import describe
from nnx_codemod.pipeline.convert import Options, convert
from nnx_codemod.project.disk import DiskSources
from nnx_codemod.report.blockers import root_blockers
from tests.phases.project import Project, compact

MLP = compact("x = nn.Dense(self.width)(x)\nreturn nn.Dense(1, name='head')(nn.relu(x))", "width: int")


def sizes(plan):
    return {size.name: describe(size.sources["__call__"]) for size in plan.summary.sizes}


def test_the_catalog_has_each_class_with_its_fields_and_family(tmp_path):
    project = Project(tmp_path, MLP + "class Wide(Model):\n    width: int = 512\n\n\nclass Plain:\n    pass")
    assert list(project.classes) == ["Model", "Wide"]
    assert not project.classes["Wide"].fields["width"].is_required
    assert project.catalog.classes.family_of(project.classes["Wide"]) == list(project.classes.values())


def test_the_catalog_has_the_uses_that_no_adapter_can_serve(tmp_path):
    project = Project(tmp_path, MLP, patch="from model import Model\n\nModel.width = 3\n")
    ((cls, why),) = project.catalog.obstacles.items()
    assert (cls.name, why.code, why.path.name, why.line) == ("Model", "changed-from-outside", "patch.py", 3)


def test_the_trace_has_each_layer_with_the_sizes_that_its_call_shows(tmp_path):
    first, head = Project(tmp_path, MLP).trace().sites
    assert first.target.rule.nnx == "flax.nnx.Linear" and head.given.name.value.value == "head"
    assert describe(first.usage.calls[0].sizes["in_features"]) == "x.shape[-1]"
    assert head.usage.calls[0].sizes["in_features"].name == "width"


def test_the_trace_decides_nothing(tmp_path):
    trace = Project(
        tmp_path, compact("return nn.Dropout(0.1, deterministic=not train)(nn.Dense(3)(x))")
    ).trace()
    assert len(trace.sites) == 2
    assert all(vars(site.decision) == vars(type(site.decision)()) for site in trace.sites)


def test_a_plan_takes_sizes_where_arithmetic_gives_them(tmp_path):
    plan = Project(tmp_path, MLP).plan()
    assert (plan.construction, sizes(plan), plan.wrapped) == ("sizes", {"in_features": "x.shape[-1]"}, ())


def test_a_plan_takes_examples_where_a_step_has_no_rule(tmp_path):
    plan = Project(tmp_path, compact("return nn.Dense(3)(jnp.unique(x, size=5))")).plan()
    assert (plan.construction, sizes(plan)) == ("example", {"x": "x"})


def test_a_flag_moves_from_the_constructor_to_the_call(tmp_path):
    plan = Project(tmp_path, compact("return nn.Dropout(0.1, deterministic=not train)(x)")).plan()
    ((edit, _),) = plan.methods.call_edits.values()
    assert [(name, ast.unparse(value)) for name, value in edit.added] == [("deterministic", "not train")]


def test_a_layer_that_nnx_lacks_is_wrapped(tmp_path):
    (site,) = Project(tmp_path, compact("return nn.ConvLocal(3, (1,))(x)")).plan().wrapped
    assert site.why_wrapped.code == "no-twin"


def test_a_class_that_cannot_be_planned_gets_a_reason(tmp_path):
    why = Project(tmp_path, compact("print(self)\nreturn x")).plan()
    assert (why.code, why.line) == ("self-escapes", 8)


def test_the_edits_replace_constructions_and_adapt_the_users(tmp_path):
    project = Project(tmp_path, MLP, train="from model import Model\n\nmodel = Model(3)\n")
    (model, train), failures = project.edits()
    replaced = {ast.unparse(node): sketch(codes[-1]) for node, codes in model.replaced.items()}
    assert not failures and replaced["nn.Dense(1, name='head')"] == "self.head"
    assert [change.through for change in train.calls.values()] == ["NNXToLinen"]


def test_results_are_frozen(tmp_path):
    project = Project(tmp_path, MLP)
    for result in (project.catalog, project.trace(), project.plan(), *project.edits()[0]):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(result, dataclasses.fields(result)[0].name, None)


def test_blockers_are_ranked_by_the_classes_that_they_hold_back(tmp_path):
    classes = {
        "Lone": "self.path",
        "Leaf": "self.scope",
        "Middle": "Leaf()(x), self.variables",
        "Top": "Middle()(x)",
        "Other": "Leaf()(x)",
        "Above": "Other()(x)",
    }
    template = "class {}(nn.Module):\n    @nn.compact\n    def __call__(self, x):\n        return {}\n"
    source = "\n".join(["import flax.linen as nn", *(template.format(*pair) for pair in classes.items())])
    (tmp_path / "model.py").write_text(source)
    reports = convert(DiskSources(tmp_path, root=tmp_path), Options()).classes
    ranked = [sorted(each.name for each in blocker.classes) for blocker in root_blockers(reports)]
    assert ranked == [["Leaf", "Other"], ["Middle", "Top"], ["Lone"]]
