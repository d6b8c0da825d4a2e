"""Any schema or pattern gives a grammar that works or a refusal, and never a crash.

For a long run: pytest --hypothesis-profile long, under `ulimit -d`.
"""

import contextlib
import json
import random

import jsonschema
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from mercury_engines import RequestError
from mercury_serve.protocol.formats import Format
from mercury_serve.text.grammar.builder import Markup, constraint_for
from mercury_serve.text.terms.glossary import Spellings

BYTES = LLTokenizer("byte")
NAMES = st.sampled_from("abc")
COUNTS = st.sampled_from([0, 1, 2, 7, 1000, 10**6, 10**18, -1])
PIECES = [
    *"ab.|()[]^$*+?\\/\n",
    r"\d",
    r"\p{L}",
    r"\1",
    "(?!",
    "(?i)",
    "(?:",
    "{2}",
    "{999}",
    "{0,99999}",
    "é",
    "&",
    "~",
]
PATTERNS = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
NUMBERS = st.sampled_from([0, 1, -3, 0.1, 1e-9, 1e308, 2**70])
LEAVES = st.fixed_dictionaries(
    {},
    optional={
        "type": st.sampled_from(
            ["string", "integer", "number", "array", "object", ["string", "null"]]
        ),
        "pattern": PATTERNS,
        "maxLength": COUNTS,
        "minItems": COUNTS,
        "minimum": NUMBERS,
        "multipleOf": NUMBERS,
    },
) | st.sampled_from(
    [
        True,
        False,
        {"enum": ["a", 1]},
        {"format": "date"},
        {"$ref": "#"},
        {"$ref": "#/$defs/a"},
        {"$ref": "#/$defs/b"},
    ]
)
SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.fixed_dictionaries(
            {"properties": st.dictionaries(NAMES, inner), "required": st.lists(NAMES, unique=True)}
        ),
        st.dictionaries(
            st.sampled_from(["items", "not", "additionalProperties"]), inner, min_size=1
        ),
        st.dictionaries(
            st.sampled_from(["anyOf", "oneOf", "allOf", "prefixItems"]),
            st.lists(inner, min_size=1, max_size=3),
            min_size=1,
        ),
    ),
    max_leaves=8,
)


def some_answer(form):
    """A random text of the format, or None if it is refused or does not end soon."""
    with contextlib.suppress(RequestError):
        lark = constraint_for(form, None, "never", Markup()).grammar.lark
        matcher, written, rng = LLMatcher(BYTES, lark, log_level=0), [], random.Random(0)
        while len(written) < 60 and not matcher.is_error() and not matcher.is_stopped():
            allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:256]) if bias]
            if not allowed:
                break
            written.append(rng.choice([b for b in allowed if b in b'"]}a'] or allowed))
            matcher.consume_token(written[-1])
        return (
            bytes(written).decode() if not matcher.is_error() and matcher.is_accepting() else None
        )


def test_a_plain_schema_is_not_refused():
    """The property below would also hold if every schema were refused."""
    schema = {"properties": {"v": {"enum": ["a"]}}, "required": ["v"], "type": "object"}
    assert json.loads(some_answer(Format("json", schema, "schema"))) == {"v": "a"}


@given(schema=SCHEMAS, definitions=st.dictionaries(NAMES, SCHEMAS), is_strict=st.booleans())
def test_any_schema_is_refused_or_gives_valid_json(schema, definitions, is_strict):
    from mercury_serve.text.terms.json_glossary import JsonRewriter

    whole = {"type": "object", "properties": {"v": schema}, "required": ["v"], "$defs": definitions}
    if text := some_answer(Format("json", whole, "schema", is_strict)):
        rewritten = json.loads(JsonRewriter(Spellings({"a": '"b"'}), whole).push(text, final=True))
        assert "v" in rewritten
        # The validator has other patterns, rounds differently, and follows a cycle for ever.
        if is_strict and not any(
            word in json.dumps(whole) for word in ("pattern", "multipleOf", "$ref", "minimum")
        ):
            jsonschema.validate(rewritten, whole)


@given(pattern=PATTERNS)
def test_any_pattern_is_refused_or_gives_a_working_grammar(pattern):
    text = some_answer(Format("regex", pattern, "pattern"))
    if pattern.isalpha():
        assert text == pattern
