"""Finds objects that nothing links to: a parameter knows neither its module nor that module's wrapper."""

import gc
import weakref
from itertools import compress
from typing import Any

# The live instances of classes whose constructors are being watched, by id. These need no search.
tracked: "dict[type, weakref.WeakValueDictionary[int, Any]]" = {}


def instances(kind: type) -> list[Any]:
    """Every live object of a class, but for those that `gc.freeze` has hidden. A search takes tens of ms."""
    wanted = set(map(id, subclasses(kind)))
    known = next((live for base, live in tracked.items() if issubclass(kind, base)), None)
    objects = gc.get_objects() if known is None else [ref() for ref in known.valuerefs()]
    # isinstance would ask each object for __class__, which wakes lazy proxies. A class may be unhashable.
    return list(compress(objects, map(wanted.__contains__, map(id, map(type, objects)))))


def subclasses(kind: type) -> list[type]:
    """At any depth, and the class itself."""
    kinds = [kind]
    for known in kinds:
        kinds += type.__subclasses__(known)
    return kinds
