"""Random JSON schemas, in many spellings, each with a value that fits it."""

TEXTS = [
    "", " ", "3.10", "007", "-1e5", "true", "True", "None of it", "[1, 2]", '{"a": 1}', '"quoted"',
    "é世🙂", "a\\nb\\", "\n  indented\n\n", "<p>x</p> <", "</tool_call> x", "</parameter> x",
    "</function> x", "</arg_value> x", "```", "it's", "\t\x01",
]  # fmt: skip
KEYS = ["a", "name", "arguments", "file_path", "x-y.z", "é", "with space"]


class Generator:
    def __init__(self, rng):
        self.rng = rng
        self.folder = rng.choice(["$defs", "definitions"])
        self.definitions = {}

    def tool(self):
        """Return a tool's parameters, and arguments for it."""
        schema, value = self.object(depth=0)
        schema = self.respell(schema, keep_type=True)
        return schema | {self.folder: self.definitions}, value

    def object(self, depth):
        rng, properties, value = self.rng, {}, {}
        for key in rng.sample(KEYS, rng.randint(1, 4)):
            properties[key], item = self.any(depth + 1)
            if rng.random() < 0.8:
                value[key] = item
        required = [key for key in value if rng.random() < 0.7]
        closed = {"required": required, "additionalProperties": False}
        return {"type": "object", "properties": properties} | closed, value

    def any(self, depth):
        rng = self.rng
        kinds = ["text"] * 4 + ["integer", "number", "boolean", "enum", "null"]
        kind = rng.choice(kinds + ["array", "object"] * (depth < 3))
        if kind == "text":
            made = {"type": "string", "format": "path"}, rng.choice(TEXTS)
        elif kind == "integer":
            made = {"type": "integer", "minimum": -5}, rng.choice([0, -5, 2**70])
        elif kind == "number":
            made = {"type": "number"}, rng.choice([1, -0.25, 3.5])
        elif kind == "boolean":
            made = {"type": "boolean"}, rng.random() < 0.5
        elif kind == "enum":
            options = rng.sample(TEXTS[2:12], 3)
            made = {"enum": options}, options[0]
        elif kind == "null":
            schema, _ = self.any(3)
            return {"anyOf": [schema, {"type": "null"}]}, None
        elif kind == "array":
            schema, item = self.any(depth + 1)
            made = {"type": "array", "items": schema, "maxItems": 2}, [item] * rng.randrange(3)
        else:
            made = self.object(depth)
        return self.respell(made[0]), made[1]

    def respell(self, schema, keep_type=False):
        """Return a schema that allows the same values, and maybe null too."""
        rng, name = self.rng, f"d {len(self.definitions)}/~"
        match rng.randrange(5 if keep_type else 8):
            case 0:
                self.definitions[name] = schema
                pointer = name.replace("~", "~0").replace("/", "~1").replace(" ", "%20")
                return self.respell({"$ref": f"#/{self.folder}/{pointer}"}, keep_type)
            case 1 if "$ref" not in schema:
                self.definitions[name] = schema | {
                    "$anchor": (anchor := f"a{len(self.definitions)}")
                }
                return {"$ref": f"#{anchor}", "description": "An anchor."}
            case 2:
                return {"allOf": [schema, {"title": "Anything"}]}
            case 5:
                return {"anyOf": [schema, {"type": "null"}], "default": None}
            case 6 if "type" in schema:
                return schema | {"type": [schema["type"], "null"]}
            case 7 if "type" in schema:
                return {"oneOf": [{"type": "null"}, schema]}
        return schema
