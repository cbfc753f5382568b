"""The shape of the import graph. It counts imports in functions and under TYPE_CHECKING too."""

from graphlib import TopologicalSorter

import grimp
import pytest


@pytest.fixture(scope="module")
def graph():
    packages = ("kvgrove", "kvgrove_radix", "kvgrove_tenants")
    return grimp.build_graph(*packages, include_external_packages=True, cache_dir=None)


def test_no_module_is_part_of_an_import_cycle(graph):
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # raises a CycleError that names one
    assert order.index("kvgrove.gateway.service") < order.index("kvgrove.api.app")


@pytest.mark.parametrize("library", ["litestar", "uvicorn"])
def test_the_gateway_knows_nothing_of_http(graph, library):
    assert not graph.chain_exists("kvgrove.gateway", library, as_packages=True)
