"""The shape of the source tree. The direction of imports between packages is checked by `make lint`."""

import ast
from collections import Counter, defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[1]
SOURCES = [
    path
    for package in ("engines/mercury_engines", "mercury_serve")
    for path in (ROOT / package).rglob("*.py")
]


def test_no_class_name_is_used_twice():
    trees = (ast.parse(path.read_bytes()) for path in SOURCES)
    names = Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    assert len(names) > 300
    assert [name for name, count in names.items() if count > 1] == []


def test_no_folder_has_more_than_15_modules():
    sizes = Counter(path.parent for path in SOURCES if not path.name.startswith("__"))
    assert {folder.name: size for folder, size in sizes.items() if size > 15} == {}


def test_no_modules_or_folders_import_each_other_even_lazily_or_for_types():
    graph = grimp.build_graph("mercury_engines", "mercury_serve", cache_dir=None)
    needs = defaultdict(set)
    for importer in graph.modules:
        for imported in graph.find_modules_directly_imported_by(importer):
            # An import counts between the two siblings in which the modules' paths part.
            ours, theirs = importer.split("."), imported.split(".")
            pairs = enumerate(zip(ours, theirs, strict=False), 1)
            depth = next((at for at, (one, other) in pairs if one != other), None)
            needs[".".join(ours[:depth])].add(".".join(theirs[:depth]))
    assert len(list(TopologicalSorter(needs).static_order())) > 300
