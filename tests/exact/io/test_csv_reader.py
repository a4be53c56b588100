import pytest

from klr_rl.exact import read_csv, read_grid

HEADER = "state,action,next_state,probability,reward,terminated\n"
NOTED = HEADER.replace("terminated", "note")
CLEAN = HEADER + "é,go,é,0.75,-1200.5,0\né,go,end,0.25,3,1\n"


def read_content(tmp_path, content):
    (tmp_path / "m.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_csv(tmp_path / "m.csv")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("terminated", "ends"),
        CLEAN.replace("state,action,next_state", "idstatefrom,idaction,idstateto"),
        HEADER.replace(",", ";") + "é;go;é;75%;-1.200,50 €;FALSCH\né;go;end;25%;3 €;WAHR\n",
        HEADER[:-1]
        + ',note\né,go,é,.75,-1200.5,0,"2 lines:\na, b, c, d, e"\né,go,end,.25,3,1,12" pipe',
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t").replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        "My model,,\n\n" + CLEAN.replace("\n", ",,\n,,,\n") + "# The end\n",
        HEADER + 'e\u0301 , go, é,75%,"($1,200.50)",FALSE\né,go,end,1/4,3e0,Yes',
        "Done,Reward,Note,Next State,Prob,Action,STATE\n,−1 200.5,a,é,.75,go,é\nx,3,,end,.25,go,é",
    ],
)
def test_read_csv_accepts_spreadsheet_formats(tmp_path, content):
    model = read_content(tmp_path, content)
    assert (model.state_labels, model.action_labels) == (["é", "end"], ["go"])
    assert model.to_table()[0][0] == [(0.75, 0, -1200.5, False), (0.25, 1, 3, True)]


def test_read_csv_sorts_integer_labels_and_keeps_codes_as_text(tmp_path):
    model = read_content(tmp_path, HEADER + "10,007,2.0,1,0\n2,7,10,1,0\n")
    assert (model.state_labels, model.action_labels) == ([2, 10], ["007", "7"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + "b,go,a,1,0\n\na,go,a,0.5,0\n", "row 4: state 'a', action 'go': .* sum to 0.5"),
        (HEADER + "a,go,a,1,0\na,stay,aa,1,0\n", "row 3: .* 'aa' has no transitions"),
        (HEADER + "a,go,a,-0.5,0\n", "row 2: probability -0.5 is not between"),
        (HEADER + "a,go,a,1,nan\n", "row 2: reward must be a finite number"),
        (HEADER + "a,go,a,1,\n", "row 2: reward is empty"),
        (HEADER + 'a,go,a,1,"1,200"\n', "row 2: reward '1,200' could be thousands or decimals"),
        (HEADER + "a,go,a,1,2,5,0\n", "row 2: more cells"),
        (HEADER + "a,go,a,1,0,maybe\n", "row 2: terminated must be true or false"),
        (HEADER + "up,go,Up,1,0,1\n", "differs only in case"),
        (CLEAN.replace("terminated", "termnated"), "is 'termnated' meant"),
        (CLEAN.replace("reward", "cost"), "no reward column"),
        (b"\x81\xff" + CLEAN.encode(), "save it as UTF-8"),
        (HEADER + "a,go,a,1,$1.200\n", "row 2: .* thousands or decimals"),
        (HEADER + "a,go,a,1.0,1.200 €\n", "row 2: .* thousands or decimals"),
        ((HEADER + "a,go,a,1,1.200\n").replace(",", ";"), "row 2: .* thousands or decimals"),
        (HEADER + "a,go,a,1,1€50\n", "row 2: reward must be a finite number"),
        (HEADER + "a,go,a,1,$5\na,stay,a,1,€5\n", "row 3: rewards mix the currencies"),
        (HEADER + "1,go,end,1,0,1\n1.0,stay,end,1,0,1\n", "'1.0' differs only in"),
        (CLEAN.replace("terminated", "game over"), "row 3: the yes/no column 'game over'"),
        (NOTED + 'a,go,a,1,1,"cheap\na,stay,a,1,5,best\n', "row 2: a quote .* not closed"),
        (NOTED + 'a,go,a,1,1,"cheap\na,stay,a,1,5,12"\n', "row 2: a quote .* not closed"),
        (NOTED + 'a,go,a,1,1,\na,"stay,a,1,5,', "row 3: a quote .* not closed"),
        (HEADER + 'a,"go,a,1,1\na,"stay",a,1,5\n', "row 2: a quote .* not closed"),
        pytest.param(
            NOTED + 'a,go,a,1,1,"\n' + "a,go,a,0,1,\n" * 20_000, "row 2: a quote", id="long"
        ),
        ("", "no header row"),
    ],
)
def test_read_csv_errors_name_the_row_and_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_content(tmp_path, content)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("a,go,a,1,1.125", [1.125]),
        ("a,go,a,1, $-   \na,stay,a,1,-$5", [0, -5]),
        ("a,go,a,1,$1.250\na,stay,a,1,$0.125", [1.25, 0.125]),
        ('a,go,a,1.0,"$1,200"', [1200]),
        ("a;go;a;1,000;1.200 €", [1200]),
        ("a;go;a;1;1.200\na;stay;a;1;1.200.000", [1200, 1_200_000]),
        ("a;go;a;12,500%;1,125\na;go;a;87,500%;CHF 1'200", [1.125, 1200]),
    ],
)
def test_read_csv_parses_amounts(tmp_path, rows, expected):
    header = HEADER.replace(",", ";") if ";" in rows else HEADER
    assert read_content(tmp_path, header + rows).reward.tolist() == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("label", ["é", "ÀÉ", "größe"])
def test_readers_decode_text_with_many_symbols(tmp_path, encoding, label):
    text = HEADER + f"{label},go,{label},2.5%,(€5)\n" * 40
    model = read_content(tmp_path, text.encode(encoding))
    assert (model.state_labels, set(model.reward)) == ([label], {-5})
    (tmp_path / "map.txt").write_text("é = wall\nSéé.G\n", encoding=encoding)
    assert read_grid(tmp_path / "map.txt").rows == ("Séé.G",)


def test_read_csv_warns_of_a_second_boolean_column(tmp_path):
    with pytest.warns(UserWarning, match="row 2: the yes/no column 'allowed'"):
        read_content(tmp_path, HEADER[:-1] + ",allowed\na,go,a,1,0,no,yes\na,stay,a,1,0,no,no\n")


def test_read_csv_starts_at_the_first_row_or_the_given_labels(tmp_path):
    model = read_content(tmp_path, HEADER + "3,go,2,1,1,no\n2,go,0,1,1,yes\n")
    assert (model.state_labels, model.start.tolist()) == ([0, 2, 3], [0, 0, 1])
    assert read_csv(tmp_path / "m.csv", start="2").start.tolist() == [0, 1, 0]
    assert read_csv(tmp_path / "m.csv", start=[2, 3]).start.tolist() == [0, 0.5, 0.5]
    with pytest.raises(ValueError, match="start=1 is not a state label"):
        read_csv(tmp_path / "m.csv", start=1)
