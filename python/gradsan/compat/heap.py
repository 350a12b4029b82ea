"""Finds objects that nothing links to: a parameter knows neither its module nor that module's wrapper."""

import gc
from itertools import compress
from typing import Any


def instances(kind: type) -> list[Any]:
    """Every live object of a class, but for those that `gc.freeze` has hidden. It takes tens of ms."""
    kinds = [kind]
    for known in kinds:
        kinds += type.__subclasses__(known)
    # isinstance would ask each object for __class__, which wakes lazy proxies. A class may be unhashable.
    objects, wanted = gc.get_objects(), set(map(id, kinds))
    return list(compress(objects, map(wanted.__contains__, map(id, map(type, objects)))))
