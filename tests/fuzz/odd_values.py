"""Values that are likely to upset a parser, and changes to a JSON document that keep it valid."""

import json

_INTEGERS = (0, 1, 2, 3, 4, 7, 8, 16, 31, 32, 33, 48, 64, 255, 256, 1024, 1025, -1, -32, 1 << 16, 1 << 24)
_HUGE_INTEGERS = ((1 << 24) + 1, (1 << 31) - 1, 1 << 31, (1 << 32) - 1, (1 << 63) - 1, -(1 << 63), (1 << 64) - 1)
_FLOATS = (0.0, 0.5, 1.0, 2.0, -1.0, 1e-6, 1e-29, 1e-44, 1e4, 1e29, 3e38, float("inf"), float("nan"))
_TEXTS = ("", " ", "a\nb", "\x1b[2J", "\0", "é天😀", "\udcff", "x" * 1200, "9" * 30, "٣", "(", ".*", "a b")


def odd_integer(random, old=None):
    if type(old) is int and random.random() < 0.4:
        return random.choice((old - 1, old + 1, old * 2, old // 2))
    return random.choice(_HUGE_INTEGERS if random.random() < 0.2 else _INTEGERS)


def odd_float(random):
    return random.choice(_FLOATS)


def odd_text(random, words):
    return random.choice(_TEXTS if random.random() < 0.4 else words)


def odd_name(random, old, words):
    """A name with dots, of which one part is changed, added or left out."""
    parts = old.split(".")
    index = random.randrange(len(parts))
    new = random.choice([[odd_text(random, words).strip(".")], [str(odd_integer(random))], []])
    parts[index : index + random.randint(0, 1)] = new
    return ".".join(parts)


def odd_shape(random, old):
    shape = list(old)
    index = random.randrange(len(shape) + 1)
    sizes = [abs(odd_integer(random, each)) % (1 << 64) for each in shape[index : index + 1] or [1]]
    shape[index : index + random.choice((0, 1, 1, 1))] = random.choice([sizes, sizes, sizes, [1], []])
    return shape[::-1] if random.random() < 0.1 else shape


def odd_json(random, words, old=None, depth=0):
    """Mostly of the old value's type."""
    kinds = (int, float, str, bool, type(None), *((list, dict) if depth < 2 else ()))
    kind = type(old) if old is not None and random.random() < 0.5 else random.choice(kinds)
    if kind in (list, dict):
        items = [odd_json(random, words, None, depth + 1) for _ in range(random.randint(0, 3))]
        return items if kind is list else {odd_text(random, words): item for item in items}
    scalars = {int: odd_integer(random, old), float: odd_float(random), bool: random.random() < 0.7}
    return odd_text(random, words) if kind is str else scalars.get(kind)


def change_json(random, words, node):
    """Changes, adds or removes one entry of a list or a dictionary, at any depth."""
    keys = list(node) if isinstance(node, dict) else range(len(node))
    if not keys or random.random() < 0.3:
        if isinstance(node, dict):
            node[odd_text(random, words)] = odd_json(random, words)
        else:
            node.append(odd_json(random, words))
        return
    key = random.choice(keys)
    if isinstance(node[key], dict | list) and random.random() < 0.7:
        change_json(random, words, node[key])
    elif random.random() < 0.2:
        del node[key]
    else:
        node[key] = odd_json(random, words, node[key])


def json_object(data):
    """None unless the bytes are one."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None
