"""A Griffe extension for a habit of this package's docstrings: several arguments that share a description."""

import re

import griffe

SHARED = re.compile(r"^    (\**\w+(?:, \**\w+)+): (.*(?:\n        .*)*)", re.MULTILINE)


class SharedDescriptions(griffe.Extension):
    """Repeats the description in `a, b: text` for each name, since Griffe would take `b` for a type."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = SHARED.sub(
                lambda match: "\n".join(f"    {name}: {match[2]}" for name in match[1].split(", ")),
                obj.docstring.value,
            )
