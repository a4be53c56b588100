import numpy as np
import pytest

from klr_rl.exact import read_pomdp

PREAMBLE = "discount: 0.9\nvalues: reward\nstates: calm storm\nactions: 2\nobservations: dry wet\n"
MATRICES = """T: 0
identity
T: 1
0.3 0.7
0.5 0.5
O: 0 uniform
O: 1
1 0
0.2 0.8
R: 0 : * : * : * -1
R: 1 : calm
1 2
3 4
"""
ENTRIES = """# The same, with later entries that replace earlier ones.
T: * uniform
T : 0 : calm
1.0 0  # A row.
T:0:1:0 0
T:0:storm:storm 1e0
T: 1 : 0 : calm .3 T: 1 : 0 : 1 +0.7
O: * : * : * 0.5
O: 1 : calm 1 0
O: 1 : storm : dry 0.2
O: 1 : storm : wet 0.8
R: * : * : * : * 9
R: 0 : * : * - 1 -1
R: 1 : * : * : * 0
R: 1 : calm : calm : * 1
R: 1 : calm : storm 3 4
"""


@pytest.fixture
def read(tmp_path):
    def read_text(text, encoding="utf-8"):
        (path := tmp_path / "weather.pomdp").write_bytes(text.encode(encoding))
        return read_pomdp(path)

    return read_text


@pytest.mark.parametrize("body", [MATRICES, ENTRIES])
@pytest.mark.parametrize(("values", "sign"), [("reward", 1), ("cost", -1)])
def test_each_notation_gives_the_same_model(read, body, values, sign):
    model = read((PREAMBLE.replace("reward", values) + body).replace("\n", "\r\n"), "utf-16")
    assert model.transitions.tolist() == [[[1, 0], [0, 1]], [[0.3, 0.7], [0.5, 0.5]]]
    assert model.emissions.tolist() == [[[0.5, 0.5], [0.5, 0.5]], [[1, 0], [0.2, 0.8]]]
    assert (sign * model.reward).tolist() == [-1] * 4 + [1, 3, 4, 0, 0, 0]
    assert (model.gamma, model.state_labels) == (0.9, ["calm", "storm"])


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("", [0.5, 0.5]),
        ("start: uniform", [0.5, 0.5]),
        ("start:\n0.25 0.75", [0.25, 0.75]),
        ("start: 1 0", [1, 0]),
        ("start: storm", [0, 1]),
        ("start: 1", [0, 1]),
        ("start include: calm 1", [0.5, 0.5]),
        ("start exclude: calm", [0, 1]),
    ],
)
def test_start_forms_set_the_belief_and_reset(read, start, expected):
    model = read(f"{PREAMBLE}{start}\n{MATRICES}T: 1 : storm reset")
    assert model.start.tolist() == model.transitions[1, 1].tolist() == expected


def test_a_name_may_be_a_keyword(read):
    model = read((PREAMBLE + ENTRIES).replace("dry", "R").replace("wet", "start"))
    assert (model.observation_labels, model.emissions[1, 1, 0]) == (["R", "start"], 0.2)


def test_rounded_rows_are_normalized(read):
    model = read(PREAMBLE + MATRICES.replace("0.3 0.7", "0.3333 0.6666"))
    np.testing.assert_allclose(model.transitions[1, 0], [1 / 3, 2 / 3])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.5 0.5", "0.5 0.6", "line 10: T for action 1 and state 'storm' sums to 1.1"),
        ("0.5 0.5", "0.5", "line 8: T needs 4 numbers here, but has 3"),
        ("0.5 0.5", "0.5 0.5 0", "line 10: T on line 8 needs 4 numbers, but has more"),
        ("0.5 0.5", "0,5 0,5", "line 10: .* has '0,5'"),
        ("0.5 0.5", "-0.5 1.5", "line 10: the probability -0.5"),
        ("1 : calm", "1 : clam", "line 16: 'clam' is none of the 2 states"),
        ("T: 1", "T: 2", "line 8: '2' is none of the 2 actions"),
        ("O: 0 uniform", "", "O for action 0 and state 'calm' is missing"),
        ("0.9", "1.5", "line 1: discount"),
        ("reward", "profit", "line 2: values"),
        ("calm storm", "calm calm", "line 3: states has the name 'calm' twice"),
        ("calm storm", "99999999999999999999", "line 3: too many states"),
        ("actions: 2\n", "", "line 5: actions must be declared"),
        ("actions:", "action:", "line 4: unknown keyword 'action'"),
        ("* -1", "* nan", "line 15: .* has 'nan'"),
    ],
)
def test_errors_name_the_line_and_the_cause(read, old, new, message):
    with pytest.raises(ValueError, match=message):
        read((PREAMBLE + MATRICES).replace(old, new))
