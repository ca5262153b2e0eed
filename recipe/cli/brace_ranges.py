"""Let a split's brace range through the shell and Hydra's override grammar."""

import re
from itertools import groupby, islice

from recipe.runtime.log import log_notice
from recipe.runtime.path_patterns import expand_braces

SPLIT_OVERRIDE = re.compile(r"\+*data\.(train|dev|test)=")
# Braces or a character class inside a path: not an interpolation, a list, or escaped already.
PATTERN_SYNTAX = re.compile(r"(?<![$\\])\{[^{}:]*\}|(?<![=\[,\s\\])\[[^\[\]]*\]")


def _restore_range(overrides: list[str]) -> str | None:
    """Return the brace range that a shell expanded to `overrides`, if there is one."""
    first, last = (re.split("([0-9]+)", overrides[index]) for index in (0, -1))
    pattern = "".join(
        start if start == end else f"{{{start}..{end}}}"
        for start, end in zip(first, last, strict=False)
    )
    is_same = list(islice(expand_braces(pattern), len(overrides) + 1)) == overrides
    return pattern if is_same else None


def _escape_pattern(override: str) -> str:
    if "'" in override or '"' in override:
        return override
    return PATTERN_SYNTAX.sub(lambda match: re.sub(r"([][{},])", r"\\\1", match[0]), override)


def _get_split_name(argument: str) -> str | None:
    return match[1] if (match := SPLIT_OVERRIDE.match(argument)) else None


def adapt_brace_ranges(arguments: list[str]) -> list[str]:
    """A shell repeats an unquoted override for each value, and Hydra would keep only the last."""
    adapted: list[str] = []
    for split, group in groupby(arguments, _get_split_name):
        overrides = list(group)
        if split and len(overrides) > 1:
            if pattern := _restore_range(overrides):
                log_notice(f"{len(overrides):,} values of data.{split} are read as {pattern}")
                overrides = [pattern]
            else:
                log_notice(
                    f"data.{split} is given {len(overrides):,} times, and only the last is used. "
                    "If the shell expanded braces, quote the argument"
                )
        adapted += map(_escape_pattern, overrides) if split else overrides
    return adapted
