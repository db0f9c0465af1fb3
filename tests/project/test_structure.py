"""The shape of the source. import-linter holds the order of its packages."""

from collections import Counter
from graphlib import TopologicalSorter

import grimp
import pytest

from fedcohort_strategies.registry import MODELS, OUTCOMES

PACKAGES = (
    "fedcohort",
    *(f"fedcohort_{name}" for name in ("server", "client", "strategies", "core")),
)


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph(*PACKAGES, exclude_type_checking_imports=True, cache_dir=None)


def test_no_modules_import_each_other_in_a_circle(graph):
    """Imports inside functions count too. A circle raises CycleError, which names it."""
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(graph.modules) > 200


def test_no_folder_has_more_than_15_modules(graph):
    modules = (module for module in graph.modules if not graph.find_children(module))
    sizes = Counter(module.rpartition(".")[0] for module in modules)
    assert not {folder: size for folder, size in sizes.items() if size > 15}


def test_the_registry_lists_each_class_under_its_own_type():
    for name, kind in (OUTCOMES | MODELS).items():
        assert kind.model_fields["type"].annotation.__args__ == (name,)
