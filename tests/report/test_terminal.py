from sut.report.terminal import columns, table


def test_a_table_keeps_its_texts_whole_and_literal():
    long = "[bold]a[/] :smile: " + "word " * 100 + "end"
    assert table("Title", [("Why", long), ("", "two\nlines"), ("Log", "a\tb\x1b[2J")]).split("\n") == [
        "Title",
        f"  Why                {long}",
        "                     two",
        "                     lines",
        "  Log                a       b?[2J",
    ]


def test_a_column_is_as_wide_as_its_widest_cell():
    assert columns([["", "ms"], ["batch size 1", "2.5"]]) == ["                ms", "  batch size 1  2.5"]
