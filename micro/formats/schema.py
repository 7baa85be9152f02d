"""Names in the Circle schema. TFLite gives every operator, option table and type they share the same number."""

import re
from functools import cache
from typing import Any

from circle_schema import circle

CIRCLE_IDENTIFIER, TFLITE_IDENTIFIER = b"CIR0", b"TFL3"
MAX_DEPRECATED_CODE = 127  # the older of the two opcode fields is one byte, and holds this for any larger code


def get_enum_members(enum: type) -> dict[str, int]:
    return {name: number for name, number in vars(enum).items() if not name.startswith("_")}


OPERATOR_NUMBERS = get_enum_members(circle.BuiltinOperator.BuiltinOperator)
OPERATOR_NAMES = {number: name for name, number in OPERATOR_NUMBERS.items()}
TYPE_NUMBERS = {name.lower(): number for name, number in get_enum_members(circle.TensorType.TensorType).items()}
TYPE_NAMES = {number: name for name, number in TYPE_NUMBERS.items()}
OPTION_NUMBERS = get_enum_members(circle.BuiltinOptions.BuiltinOptions)

# Most option tables are named after their operator. These are not.
SHARED_TABLES = {
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_PROD"), "Reducer"),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), "MaximumMinimum"),
    "L2_NORMALIZATION": "L2Norm",
}
TABLES = {name.lower(): name for name in OPTION_NUMBERS}


def get_option_table(code: str) -> str | None:
    return TABLES.get(f"{SHARED_TABLES.get(code, code).replace('_', '')}options".lower())


def make_table(table: str, **fields: Any) -> Any:
    """Creates a table of the schema's object API, with defaults for the fields not in `fields`."""
    instance = getattr(getattr(circle, table), table + "T")()
    vars(instance).update(fields)
    return instance


@cache
def get_option_fields(table: str) -> dict[str, str]:
    """Maps the snake-case name of each field to its attribute name in the object API."""
    return {re.sub("[A-Z]", lambda letter: "_" + letter[0].lower(), name): name for name in vars(make_table(table))}


def get_default_options(code: str) -> dict[str, Any]:
    table = get_option_table(code)
    return unpack_options(table, make_table(table)) if table else {}


def unpack_options(table: str, options: Any) -> dict[str, Any]:
    return {name: getattr(options, attribute) for name, attribute in get_option_fields(table).items()}
