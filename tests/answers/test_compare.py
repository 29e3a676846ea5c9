import json
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moot.answers import answer_key, json_key, match_choice, quick_verdict, same_answer

SAME_AT_A_GLANCE = [
    ("72 paper clips", "72 clips total"),
    ("20°C", "20 degrees Celsius"),
    ("5 millions", "5,000,000"),
    ("two thirds", "2/3"),
    (r"\\frac{1}{2}", "one-half"),
    ("0.5", r"\frac{1}{2}"),
    (".5", r"\dfrac12"),
    ("1/2", "½"),
    ("004", "4"),
    ("$29.00.", "29"),
    (r"\$32,\!348", "32348"),
    ("1{,}000", r"1\,000"),
    ("$1,000", "1000 dollars"),
    ("1 1/2", "1.5"),
    (r"-1\frac{4}{5}", "-1.8"),
    ("2¾", "11/4"),
    (r"0.\overline{3}", "1/3"),
    ("−6", "-6"),
    ("-0", "0"),
    ("４２", "42"),
    (r"1.5 \times 10^{3}", "1.5e3"),
    ("2 million", "2,000,000"),
    ("twenty-one", "21"),
    ("One hundred and twenty apples", "120"),
    ("a dozen eggs", "12"),
    ("twelve hundred", "1200"),
    ("minus five", "-5"),
    ("72 clips", "72"),
    (r"15\mbox{ cm}^2", "15 square centimeters"),
    (r"864 \mbox{ inches}^2", "864"),
    (r"90^\circ", "90 degrees"),
    ("90°", "90"),
    ("5cm", "5"),
    (r"25\%", "25"),
    ("25%", "0.25"),
    ("52_8", "52_{8}"),
    ("x = 5", "5"),
    ("P(16) = 406", "406"),
    (r"2(a+b) = 2 \cdot 20 = 40", "40"),
    ("x = 1,000", "1000"),
    ("48 + 24 = 72", "72"),
    ("p+q=7+16=23", "23"),
    (r"x \in [-2,7]", "[-2, 7]"),
    (r"\left( 3, \frac{1}{2} \right)", "(3,0.5)"),
    ("1,-2", "-2 and 1"),
    ("x = 1, x = 2", "2, 1"),
    (r"\{1,2\}", r"\{2, 1\}"),
    (r"\text{(C)}", "c"),
    ("(B) 16 m", "**B**"),
    ("Option B", "B."),
    (r"\text{East}", "east"),
    ("3√2", r"3\sqrt2"),
    ("x²", "x^2"),
    ('{"a": 1.0, "b": [true, null]}', '{"b":[true,null],"a":1}'),
]
DIFFERENT_AT_A_GLANCE = [
    ("5 watts", "5 kilowatts"),
    ("5 cups", "5 liters"),
    ("5 March", "5 April"),
    ("10% increase", "10% decrease"),
    ("5 dollars profit", "5 dollars loss"),
    ("20°C", "20°F"),
    ("3 eighths", "3"),
    ("5 dozens", "5"),
    ("one hundred and two hundred", "10200"),
    ("one hundred and two hundred", "300"),
    ("twenty, one", "21"),
    ("one two", "3"),
    ("2 theta", "2"),
    ("H2O", "HO2"),
    ("3 R 2", "2 R 3"),
    ("-6", "6"),
    ("[2,5)", "[2,5]"),
    ("(1,2)", "(2,1)"),
    ("(1,2)", r"\{1,2\}"),
    ("(1,234)", "1234"),
    ("[1,234]", "1234"),
    ("1,2", "12"),
    ("1, 1, 2", "1, 2"),
    ("0.333333", "1/3"),
    ("0.0000001", "0.0000002"),
    ("10000000000000000001", "10000000000000000000"),
    ("5 cm", "5 m"),
    ("5 cm", "5 cm^2"),
    ("3 a.m.", "3 p.m."),
    ("5 million", "5"),
    ("52_8", "52_9"),
    ("x = 5", "y = 5"),
    ("listen", "silent"),
    ("no", "on"),
    ("3:4", "6:8"),
    ("2024-01-02", "2024-02-01"),
    ("A. Lincoln", "A. Einstein"),
    ("red, blue", "blue, red"),
    ("3 cats and 2 dogs", "3"),
    ('{"a": "X"}', '{"a": "x"}'),
    ('{"a": 1}', '{"a": true}'),
    ('{"a": 1}', '{"a": "1"}'),
    ("[1, 2, 3]", "[3, 2, 1]"),
    ("", ""),
    (None, None),
]
SAME_BY_ALGEBRA = [
    (r"\sqrt{8}", r"2\sqrt{2}"),
    (r"\frac{1}{\sqrt3}", r"\frac{\sqrt{3}}{3}"),
    (r"\sqrt{3+2\sqrt2}", r"1+\sqrt2"),
    ("2^{10}", "1024"),
    (r"\log_2 8", "3"),
    ("(x+1)^2", "x^2+2x+1"),
    ("0.1x", r"\frac{x}{10}"),
    ("pi/2", r"\frac{\pi}{2}"),
    ("6 - 5i", "z = -5i + 6"),
    ("i^2", "-1"),
    ("y = 2x + 3", "2x + 3"),
    ("y = 2x + 3", "4x - 2y + 6 = 0"),
    ("x > 2", r"(2, \infty)"),
    (r"(\sqrt{4}, \pi)", r"(2, \pi)"),
    (r"1 \pm \sqrt{19}", r"1 - \sqrt{19}, 1 + \sqrt{19}"),
    (r"(0,9) \cup (9,36)", r"(9,36) \cup (0,9)"),
    (r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", r"\begin{bmatrix} 0.5 \\ 2 \end{bmatrix}"),
    (r"\cot x", r"\frac{\cos x}{\sin x}"),
]
DIFFERENT_BY_ALGEBRA = [
    (r"\pi", "3.141593"),
    (r"\sqrt{2}", "1.4142135623730951"),
    (r"\frac{1}{2^{99}}", r"\frac{1}{2^{100}}"),
    (r"\frac{\pi}{2^{200}}", r"\frac{\pi}{2^{201}}"),
    ("10^{100}", "10^{100} + 1"),
    ("x^2 = -1", "x^2 = -2"),
    ("2x + y = 1", "1"),
    ("x < 2", r"x \le 2"),
    ("x < 2", "x > 2"),
    ("3R^2", "3r^2"),
    ("2x", "2"),
    ("2m", "2"),
    ("5!", "5"),
    ("2 3", "5"),
    ("2(3)", "5"),
    (r"\frac{4}{2}\frac{1}{2}", "2.5"),
    (r"\sqrt{4}(3)", "5"),
    (r"2\frac{\pi}{3}", r"2+\frac{\pi}{3}"),
    ("1/0", "2/0"),
    ("x_1", "x_2"),
    ("A1_{16}", "A1_{12}"),
    (r"(0,9) \cup (9,36)", "(0,36)"),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 2 \\ 1 \end{pmatrix}"),
    ("(A) and (B)", "A"),
]


@pytest.mark.parametrize(("a", "b"), SAME_AT_A_GLANCE)
def test_equal_answers_need_no_algebra(a, b):
    assert quick_verdict(a, b) is True
    assert quick_verdict(b, a) is True


@pytest.mark.parametrize(("a", "b"), DIFFERENT_AT_A_GLANCE)
def test_different_answers_need_no_algebra(a, b):
    assert quick_verdict(a, b) is False
    assert quick_verdict(b, a) is False


@pytest.mark.parametrize(("a", "b"), SAME_BY_ALGEBRA)
def test_equivalent_formulas_are_the_same(a, b):
    assert quick_verdict(a, b) is None
    assert same_answer(a, b)
    assert same_answer(b, a)


@pytest.mark.parametrize(("a", "b"), DIFFERENT_BY_ALGEBRA)
def test_nothing_merges_by_rounding_or_leniency(a, b):
    assert not same_answer(a, b)
    assert not same_answer(b, a)


fractions = st.fractions(-(10**6), 10**6, max_denominator=10**9)


@given(fractions, fractions, st.integers(1, 9))
def test_fractions_compare_as_python_compares_them(a: Fraction, b: Fraction, factor):
    latex = rf"\frac{{{a.numerator * factor}}}{{{a.denominator * factor}}}"
    assert answer_key(latex) == answer_key(str(a))
    assert quick_verdict(latex, str(b)) is (a == b)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


@given(json_values)
def test_a_json_key_is_the_value_whatever_its_layout(value):
    key = json_key(json.dumps(value, indent=2))
    assert key == json_key(json.dumps(value, sort_keys=True, ensure_ascii=False))
    assert json.loads(key) == value


@pytest.mark.parametrize("text", ["{", "NaN", "[" * 100 + "]" * 100, "[" * 100_000, "1e" + "9" * 30])
def test_json_key_refuses_what_is_not_json_or_is_too_deep(text):
    assert json_key(text) is None


def test_match_choice():
    assert match_choice("**(b)**", ["A", "B"]) == "B"
    assert match_choice("YES.", ["yes", "no"]) == "yes"
    assert match_choice("co", ["Co", "CO"]) is None
    assert match_choice("CO", ["Co", "CO"]) == "CO"
    assert match_choice("maybe", ["yes", "no"]) is None
