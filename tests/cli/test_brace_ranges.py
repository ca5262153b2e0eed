import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from recipe.cli.brace_ranges import adapt_brace_ranges


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["s-{00..02}.tar"], "s-{00..02}.tar"),
        (["[{a,b}/s-[0-3].tar, c]"], ["{a,b}/s-[0-3].tar", "c"]),
        (["'s-{0..2}.tar'"], "s-{0..2}.tar"),
        (["${oc.env:X}/${y}/s-{0..2}.tar"], "${oc.env:X}/${y}/s-{0..2}.tar"),
        # As a shell expands them.
        (["v1/s-08.tar", "v1/s-09.tar", "v1/s-10.tar"], "v1/s-{08..10}.tar"),
        (["[1/0.tar,b]", "[1/1.tar,b]", "[2/0.tar,b]", "[2/1.tar,b]"], ["{1..2}/{0..1}.tar", "b"]),
        (["a.jsonl", "b.jsonl"], "b.jsonl"),
        (["s-1.tar", "s-3.tar"], "s-3.tar"),
    ],
)
def test_hydra_parses_a_split_with_braces(capsys, values, expected):
    arguments = adapt_brace_ranges(["a={b:1}", *(f"data.train={value}" for value in values)])
    first, *_, last = OverridesParser.create().parse_overrides(arguments)
    assert (first.value(), last.value()) == ({"b": 1}, expected)
    assert capsys.readouterr().err.count("note: ") == (len(values) > 1)
