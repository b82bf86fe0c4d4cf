"""No module imports itself by way of others, even from inside a function. Types may."""

from graphlib import TopologicalSorter

import grimp


def test_the_modules_form_no_cycle():
    graph = grimp.build_graph("basinscope", exclude_type_checking_imports=True, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "basinscope.objective.landscape" in imports["basinscope.objective.objective"]
    TopologicalSorter(imports).prepare()  # Raises an error that lists the cycle.
