import math

from klr_rl.cli.output import print_json, print_table


def test_output_prints_markup_as_text_and_strict_json(capsys):
    print_table(["[bold]State"], [["[/red] :smile:"]])
    print_json({"a": [-math.inf, math.nan]})
    out = capsys.readouterr().out
    assert all(text in out for text in ("[bold]State", "[/red] :smile:", '{"a": ["-inf", null]}'))
