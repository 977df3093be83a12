"""Which of our files import which. `make lint` checks the folders' layers."""

import graphlib

import grimp


def test_no_files_import_each_other_even_indirectly_or_only_for_types():
    graph = grimp.build_graph("runsleuth", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(imports) > 100
    graphlib.TopologicalSorter(imports).prepare()  # This raises an error that lists the files in a cycle.
