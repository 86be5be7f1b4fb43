"""Random JSON Schemas, and a model that writes whatever its mask allows."""

import numpy as np

KEYS = ("a", "ab", "name", "file-path", "größe", "x_1", "type", "parameters")
CONSTANTS = ("red", "re", "", "é <b>", 'say "hi"\n', 7, -1.5, True, None, [1], {"k": "v"})
PATTERNS = ("^[a-z]{2,4}$", "^x", r"^\d+/\d$", "^(cat|dog)s?$")


def random_schema(generator, depth=2, kinds=None):
    def inner():
        return random_schema(generator, depth - 1)

    leaves = ["string", "short", "pattern", "integer", "number", "boolean", "enum", "optional", "ref"]
    low = generator.randrange(-20, 20)
    match generator.choice(kinds or leaves + ["object", "array", "anyOf"] * 2 * (depth > 0)):
        case "object":
            keys = generator.sample(KEYS, generator.randrange(5))
            return {
                "type": "object",
                "properties": {key: inner() for key in keys},
                "required": keys[generator.randrange(len(keys) + 1) :],
                "additionalProperties": False,
            }
        case "array":
            return {"type": "array", "items": inner(), "minItems": low % 3, "maxItems": low % 3 + 2}
        case "anyOf":
            return {"anyOf": [inner(), {"type": "null"}]}
        case "short":
            return {"type": "string", "minLength": low % 4, "maxLength": low % 4 + 3}
        case "pattern":
            return {"type": "string", "pattern": generator.choice(PATTERNS)}
        case "integer" | "number" as kind:
            return {"type": kind, "minimum": low, "exclusiveMaximum": low + generator.randrange(1, 200)}
        case "enum":
            return {"enum": generator.sample(CONSTANTS, 3)}
        case "optional":
            return {"type": [generator.choice(["string", "boolean"]), "null"], "description": "Or nothing."}
        case "ref":
            return {"$ref": f"#/$defs/{generator.choice(['Level', 'Node'])}"}
        case kind:
            return {"type": kind}


def random_root(generator, kinds=None):
    node = {"properties": {"next": {"$ref": "#/$defs/Node"}}, "type": "object", "additionalProperties": False}
    shared = {"Level": {"type": "integer", "enum": [1, 2]}, "Node": node}
    return random_schema(generator, kinds=kinds) | {"$defs": shared}


def allowed_ids(words):
    return np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))


def ramble(constraint, generator, eos, endings):
    """Random tokens. Now and then it tries one of the `endings`, so that texts and lists come to an end."""
    mask, output, trying = constraint.start(), [], []
    while eos not in output[-1:]:
        ids = allowed_ids(mask.allowed(output))
        if not (trying and trying[0] in ids):
            open_to_it = [each for each in endings if each[0] in ids]
            trying = generator.choice(
                open_to_it if open_to_it and generator.random() < 0.4 else [[generator.choice(ids)]]
            )
        token, *trying = trying
        output.append(int(token))
    return output
