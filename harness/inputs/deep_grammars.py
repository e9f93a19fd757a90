"""Schemas, grammars and regexes that are deep or wide, each by a size."""

import json


def _chain(size, link, last):
    definitions = {f"d{at}": link({"$ref": f"#/$defs/d{at + 1}"}) for at in range(size)}
    return {"json": {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{size}": last}}}


def _rules(size, line, last):
    lines = [line.format(at, at + 1) for at in range(size)]
    return "\n".join([*lines, last.format(size)])


def chained_refs(size):
    def holder(inner):
        return {"type": "object", "properties": {"a": inner}, "required": ["a"]}

    return _chain(size, holder, {"type": "null"})


def chained_rules(size):
    return {"grammar": "start: r0\n" + _rules(size, 'r{0}: "a" r{1} | "b"', 'r{0}: "c"')}


SHAPES = {
    "chained refs": chained_refs,
    "chained aliases": lambda size: _chain(size, dict, {"type": "null"}),
    "chained unions": lambda size: _chain(
        size, lambda inner: {"anyOf": [inner, {"type": "null"}]}, {"type": "integer"}
    ),
    "chained intersections": lambda size: _chain(
        size, lambda inner: {"allOf": [inner, inner]}, {"type": "integer"}
    ),
    "nested arrays": lambda size: {"json": '{"items":' * size + "{}" + "}" * size},
    "optional properties": lambda size: {
        "json": {"type": "object", "properties": {f"p{at}": {} for at in range(size)}}
    },
    "many items": lambda size: {"json": {"type": "array", "minItems": size, "maxItems": 2 * size}},
    "wide enum": lambda size: {"json": json.dumps({"enum": list(range(size))})},
    "chained rules": chained_rules,
    "chained terminals": lambda size: {
        "grammar": "start: T0\n" + _rules(size, 'T{0}: "a" T{1} | "b"', 'T{0}: "c"')
    },
    "doubling terminals": lambda size: {
        "grammar": "start: T0\n" + _rules(size, "T{0}: T{1} T{1}?", 'T{0}: "c"')
    },
    "chained GBNF": lambda size: {
        "grammar": "root ::= r0\n" + _rules(size, 'r{0} ::= "a" r{1} | "b"', 'r{0} ::= "c"')
    },
    "nested groups": lambda size: {"grammar": "start: " + '("a" ' * size + ")?" * size},
    "long rule": lambda size: {"grammar": "start: " + '"a"? ' * size},
    "ambiguous": lambda size: {
        "grammar": "start: a\na: a a | a a a | /[a-z ]/" + " | a" * (size % 3)
    },
    "nested regex": lambda size: {"regex": "(a" * size + ")*" * size},
    "optional letters": lambda size: {"regex": "a?b?" * size},
    "alternatives": lambda size: {"regex": "|".join(f"a{at}" for at in range(size))},
    "counted regex": lambda size: {"regex": f"(a|b)*a((a|b){{{size}}}){{{size}}}"},
}
