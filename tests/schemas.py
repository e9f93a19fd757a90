"""Varied JSON schemas, each of which bounds its texts, so that a random model ends them too."""


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


WORD = {"type": "string", "maxLength": 8}
AGE = {"type": "integer", "minimum": 0, "maximum": 120}
SCHEMAS = [
    record(name=WORD, age=AGE),
    record(métier={"enum": ["tisserand", "日本", 3, None]}, ok={"type": "boolean"}),
    record(
        day={"type": "string", "format": "date"},
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    ),
    {"type": "array", "items": AGE, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [{"const": 'a "b"\n'}, WORD], "items": False, "minItems": 2},
    {"anyOf": [{"type": "null"}, record(cat=WORD), AGE]},
    record(one={"$ref": "#/$defs/pet"}, two={"$ref": "#/$defs/pet"})
    | {"$defs": {"pet": record(legs=AGE)}},
    record(a=AGE, b=WORD) | {"required": ["b"]},
    {"type": "integer", "minimum": -500, "maximum": 500, "multipleOf": 7},
    {"allOf": [{"type": "string", "minLength": 3}, WORD]},
]
