"""Expand the brace ranges and wildcards in a path."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path

from recipe.errors import RecipeError

# {000..127} or {a,b}. NeMo spells the braces _OP_ and _CL_.
BRACE_PATTERN = re.compile(
    r"(?:\{|_OP_)(?:(?P<first>\d+)\.\.(?P<last>\d+)|(?P<choices>[^{}]*?,[^{}]*?))(?:\}|_CL_)"
)


def get_natural_sort_key(path: object) -> list[int | str]:
    """Order shard-2.tar before shard-10.tar, as a brace range does."""
    parts = re.split("([0-9]+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def expand_braces(pattern: str) -> Iterator[str]:
    if not (match := BRACE_PATTERN.search(pattern)):
        yield pattern
        return
    if match["choices"]:
        choices = iter(match["choices"].split(","))
    else:
        bounds = match["first"], match["last"]
        is_padded = any(len(bound) > 1 and bound[0] == "0" for bound in bounds)
        width = max(map(len, bounds)) if is_padded else 0
        first, last = sorted(map(int, bounds))
        choices = (f"{number:0{width}}" for number in range(first, last + 1))
    for choice in choices:
        yield from expand_braces(pattern[: match.start()] + choice + pattern[match.end() :])


def expand_path(path: Path, option: str) -> list[Path]:
    """Return `path` if it exists, or else what it matches. Each brace alternative must match."""
    if path.exists():
        return [path]
    # The existing directories are literal, whatever characters their names have.
    base = next(filter(Path.is_dir, path.parents), Path())
    paths = []
    for pattern in expand_braces(str(path.relative_to(base))):
        is_literal = (base / pattern).exists()
        names = [pattern] if is_literal else glob.glob(pattern, root_dir=base, recursive=True)
        if not names:
            raise RecipeError(f"{option}: no such file or directory: {base / pattern}")
        paths += [base / name for name in sorted(names, key=get_natural_sort_key)]
    return list(dict.fromkeys(paths))
