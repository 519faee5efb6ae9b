from ctxstream.streams.system.terminal import table


def test_a_table_shows_markup_emoji_codes_and_control_characters_as_text():
    assert table([["[red]a[/b] :smile:", "\x1b[2J\n"]]) == ["[red]a[/b] :smile:  \\u001b[2J\\u000a"]


def test_columns_line_up_by_their_width_on_screen_and_never_wrap():
    long = "word " * 99 + "end"
    rows = [["北京", "5", long], ["  a", "1,200", ""]]
    assert table(rows, right=[1]) == [f"北京      5  {long}", "  a   1,200"]
