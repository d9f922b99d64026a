"""Tools as Kimi's tokenizer declares them."""

import pytest

from coppice.text.calls.typescript import declarations
from coppice.text.messages import Tool

SCHEMA = {
    "properties": {
        "tags": {"type": "array", "items": {"type": "string", "description": "A tag."}, "maxItems": 3},
        "where": {"$ref": "#/$defs/Place", "description": "Two\n\nlines."},
        "depth": {"type": "integer", "minimum": 0, "maximum": 9, "default": 1},
        "unit": {"enum": ["C", 1, None], "default": "C"},
        "loud": {"type": ["boolean", "null"], "default": True},
    },
    "required": ["where"],
    "additionalProperties": False,
    "$defs": {"Place": {"type": "object", "description": "A place.", "additionalProperties": {"type": "number"}}},
}
DECLARED = """// A place.
interface Place {
  [k: string]: number
}
// Finds it.
type find = (_: {
  // Two

  // lines.
  where: Place,
  // maximum: 9, minimum: 0
  // Default: 1
  depth?: number,
  // Default: True
  loud?: boolean | null,
  // maxItems: 3
  tags?: Array<
    // A tag.
    string
  >,
  // Default: "C"
  unit?: "C" | 1 | None,
  [k: string]: never
}) => any;"""


def test_a_declaration():
    assert declarations([Tool("find", "Finds it.", SCHEMA)]) == DECLARED
    tree = Tool("grow", None, {"properties": {"next": {"$ref": "#"}}})
    assert declarations([tree]) == "interface parameters {\n  next?: parameters\n}\ntype grow = (_: parameters) => any;"


@pytest.mark.parametrize("schema", [{"$ref": "#/definitions/a"}, {"allOf": []}, {"type": [[]]}, {"description": 1}, 7])
def test_a_schema_with_no_such_form_is_refused(schema):
    with pytest.raises(ValueError):
        declarations([Tool("find", None, {"properties": {"a": schema}})])
