import pytest

from tailrace.text.validation import violation


@pytest.mark.parametrize(
    ("keyword", "rule", "good", "bad"),
    [
        ("not", {"const": 1}, "2", "1"),
        ("propertyNames", {"maxLength": 1}, '{"a": 1}', '{"ab": 1}'),
        ("uniqueItems", True, "[1, 2]", "[1, 1.0]"),
        ("enum", [2**53 + 1], str(2**53 + 1), str(2**53)),
        ("oneOf", [{"required": ["a"]}, {"required": ["b"]}], '{"a": 1}', '{"a": 1, "b": 1}'),
        ("pattern", "^(?!x)", '"y"', '"x"'),
    ],
)
def test_the_broken_keyword_is_named(keyword, rule, good, bad):
    schema = {"properties": {"field": {keyword: rule}}}
    assert violation(f'{{"field": {good}}}', schema) is None
    assert violation(f'{{"field": {bad}}}', schema) == f"it breaks \"{keyword}\" at '/field'"


def test_a_text_that_was_cut_short():
    assert violation('{"a": ', {}) == "it is not valid JSON"


def test_a_reference_to_a_file_is_not_read(tmp_path):
    (tmp_path / "other.json").write_text('{"type": "string"}')
    assert violation("1", {"$ref": (tmp_path / "other.json").as_uri()}) is None
