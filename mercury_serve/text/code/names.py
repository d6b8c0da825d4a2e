"""Finds references to Python's standard library that do not exist, such as `math.square`."""

import importlib
import pkgutil
from collections.abc import Iterator
from functools import cache

from tree_sitter import Node

from mercury_serve.text.code.syntax import parse

# Only these modules are imported for inspection. Others, such as `antigravity`, act when imported.
_MODULES = """
    abc argparse array ast asyncio base64 binascii bisect calendar cmath codecs collections
    collections.abc concurrent.futures configparser contextlib copy csv dataclasses datetime decimal
    difflib enum fnmatch fractions functools glob gzip hashlib heapq hmac html http inspect io
    ipaddress itertools json logging math numbers operator os os.path pathlib pickle platform pprint
    queue random re secrets shlex shutil socket statistics string struct subprocess sys tempfile
    textwrap threading time tomllib traceback types typing unicodedata unittest urllib urllib.parse
    uuid warnings weakref zipfile zlib
"""
_KNOWN = frozenset(_MODULES.split())


def unknown_names(source: str, start: int = 0) -> list[str]:
    """Returns the unknown names used after the first `start` characters. The code need not be valid."""
    nodes, first = list(_walk(parse("python", source))), len(source[:start].encode())
    imports = [entry for node in nodes for entry in _imports(node)]
    rebound = {_text(node) for node in nodes if _binds(node)}
    meanings = {name: name for name in _KNOWN}
    meanings |= {alias: meaning for _, alias, meaning, _ in imports}
    used = [path for node, _, _, path in imports if node.end_byte > first]
    for node in nodes:
        if node.type == "attribute" and node.end_byte > first:
            head, _, rest = _text(node).partition(".")
            is_dotted_name = all(map(str.isidentifier, rest.split(".")))
            if is_dotted_name and head in meanings and head not in rebound:
                used.append(f"{meanings[head]}.{rest}")
    return sorted(set(filter(None, map(_missing, used))))


def _missing(path: str) -> str | None:
    module, *parts = path.split(".")
    for part in parts:
        if module not in _KNOWN:
            return None
        if part not in _members(module):
            return f"{module}.{part}"
        module += f".{part}"
    return None


@cache
def _members(name: str) -> frozenset[str]:
    module = importlib.import_module(name)
    submodules = [each.name for each in pkgutil.iter_modules(getattr(module, "__path__", ()))]
    return frozenset([*dir(module), *getattr(module, "__all__", ()), *submodules])


def _imports(node: Node) -> Iterator[tuple[Node, str, str, str]]:
    """Yields each imported item's node, the name that it binds, what that name refers to, and its full path."""
    if node.type not in ("import_statement", "import_from_statement"):
        return
    origin = node.child_by_field_name("module_name")
    for item in node.children_by_field_name("name"):
        name = _text(item.child_by_field_name("name") or item)
        alias = item.child_by_field_name("alias")
        path = f"{_text(origin)}.{name}" if origin else name
        bound = _text(alias) if alias else name.partition(".")[0]
        yield item, bound, path if alias or origin else bound, path


def _binds(node: Node) -> bool:
    """Whether the node binds a variable, which then shadows the module of that name."""
    parent = node.parent if node.type == "identifier" else None
    if parent is None:
        return False
    if "parameter" in parent.type or "pattern" in parent.type:
        return node != parent.child_by_field_name("value")
    defines = parent.type.endswith(
        ("assignment", "definition", "for_statement", "for_in_clause", "named_expression")
    )
    return defines and node in map(parent.child_by_field_name, ("left", "name"))


def _walk(root: Node) -> Iterator[Node]:
    stack = [root]
    while stack:
        yield (node := stack.pop())
        stack += reversed(node.named_children)


def _text(node: Node) -> str:
    return (node.text or b"").decode()
