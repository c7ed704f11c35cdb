"""Tests the exact-match and F1 metrics, which compare a generated text with its gold value (the right answer)."""

import pytest

from tests.quality.rows import evaluate, make_row


def metrics_of_text(text, gold):
    return evaluate([make_row(1, gold, text=text)])["texts"]


@pytest.mark.parametrize(
    ("text", "gold", "is_exact"),
    [
        ("-5", "5", False),
        ("2.5", "25", False),
        ("C#", "C", False),
        ("18", 18.0, True),
        ("29", "$29.00", True),
        ("18", "3 * 6 #### 18", True),  # GSM8K puts the final answer after "####".
        ("\u22125", "-5", True),  # U+2212 is the Unicode minus sign.
        ("cafe\u0301", "Café", True),  # U+0301 is a combining acute accent.
        ("1,000", 1000, True),
        ("Paris.", {"text": ["Paris"], "answer_start": [3]}, True),  # This is SQuAD's answer format.
        ("Lutetia", "['Paris', 'lutetia']", True),  # Any answer in a list is accepted.
    ],
)
def test_exact_match_compares_numbers_by_value_and_ignores_formatting(text, gold, is_exact):
    assert metrics_of_text(text, gold)["exact_match"] == is_exact


@pytest.mark.parametrize(
    ("text", "gold", "is_exact"),
    [
        # JSON is compared value by value.
        ('{"age":31.0,\n"name":"Ada"}', {"name": "Ada", "age": 31}, True),
        ('{"age": 31, "name": "Ada"}', '{"name": "Ada", "age": 31}', True),
        ('```json\n{"name": "Ada"}\n```', "{'name': 'Ada', 'age': None}", True),
        ('Here it is: {"name": "Ada"}.', {"name": "Ada"}, True),
        ('{"lang": "en", "text": "Hi"}', {"text": "Hi", "lang": "en"}, True),
        ('{"text": "Hi"}', {"text": "Hi", "lang": "en"}, False),
        ('{"age": 31}', {"age": "31"}, True),
        ('{"zip": 7}', {"zip": "007"}, False),
        ('{"ok": 1}', {"ok": True}, False),
        ('{"from": "b", "to": "a"}', {"from": "a", "to": "b"}, False),
        ('{"mail": "ab@c.org"}', {"mail": "a.b@c.org"}, False),
        ('{"name": "Ada", "age": 3}', {"name": "Ada"}, False),
        ('{"name": "Ada"', {"name": "Ada"}, False),
        ('["x", "y"]', ["x", "y"], True),
        ('["x"]', ["x", "y"], False),
        ('[{"b": 2, "a": 1}]', [{"a": 1, "b": 2}], True),
        ("[]", [], True),
        ('{"answer": "Paris"}', {"text": ["Paris"], "answer_start": [3]}, True),
        ("Yes.", True, True),
        # An empty list of gold answers marks an unanswerable question, and matches a text that says so.
        ("Unanswerable.", '{"text": [], "answer_start": []}', True),
        ("There is no answer in the text.", [], True),
        ("NOT_FOUND", [], True),
        ("1840", [], False),
        ("No", [], False),
        ("unanswerable", ["1840"], False),
        # In a formula, spacing and LaTeX markup are ignored, but every mathematical symbol matters.
        ("$x^{2} + 1$", "x^2+1", True),
        ("So it is \\boxed{\\dfrac{1}{2}}.", "1/2", True),
        ("\\left( 3, \\pi \\right)", "(3,\\pi)", True),
        ("width=3 and height=4", "width = 3 and height = 4", True),
        ("a+b", "+b", False),
        ("-xyz", "xyz", False),
        ("f'(x)", "f(x)", False),
        ("2\u00b3", "23", False),
        ("3-4", "34", False),
        ("(1,200)", "(1200)", False),
        ("A, B", "B", False),
        ("] )", ") ]", False),
        ("?", "!", False),
        # Brackets or emphasis around an answer, and punctuation within words, are ignored.
        ("B", "(B)", True),
        ("**5**", "5", True),
        ("No!", "no", True),
        ("it's", "its", True),
        ("U.S.", "US", True),
        ("F-16", "F16", True),
        ("-$1,000.50", -1000.5, True),
        ("The Disney+", "Disney+", True),
    ],
)
def test_a_text_is_judged_by_what_it_means(text, gold, is_exact):
    assert metrics_of_text(text, gold)["exact_match"] == is_exact


def test_an_objects_f1_is_over_its_values():
    metrics = metrics_of_text('{"b": [2, 4], "c": 1, "a": 1}', gold={"a": 1, "b": [2, 3]})
    # The gold has 3 values and the text has 4. They share 2: "a" is 1, and "b" contains 2.
    assert metrics["f1"] == pytest.approx(2 * 2 / (3 + 4))
