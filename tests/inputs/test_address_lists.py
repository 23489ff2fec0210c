"""Lists of addresses in the forms that people save them in."""

import io

import pytest

from framequeue.inputs.address_lists import read_addresses
from framequeue.schema.errors import JobError

A, B = "s3://b/café #1+2.jpg", "https://example.com/w_1,h_2/b.mp4?s=1"


def read(content, name="list.txt", column=None, home="file:///lists/"):
    file = io.BytesIO(content.encode() if isinstance(content, str) else content)
    return [
        x.error.message if x.error else x.uri for x in read_addresses(file, home + name, column) if not x.passed_over
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", f"{A}\n{B}"),
        ("a.txt", f'\ufeff# to do\r\n\r\n  {A}\u00a0\r\n"{B}"\r\n'),
        ("a.txt", f"{A}\r{B}\r"),
        ("a.txt", f"id\tURL\r\n1\t{A}\r\n2\t{B}\r\n".encode("utf-16")),
        ("a", f'name,link\nx,{A}\ny,"{B}"\n'),
        ("a.csv", f"url\n{A}\n{B}\n"),
        ("a.csv", f'{A},cat\n"{B}",dog\n'),
        ("a.csv", f"Holiday files;;\n;;\nNr;Größe;Adresse\n1;1,5;{A}\n;;\n2;2,5;{B}\n"),
        ("a.csv", f"sep=|\nid|where\n1|{A}\n2|{B}\n"),
        ("a.csv", f'note,url,thumbnail\n"two\nlines",{A},s3://t/1.jpg\nnote,url,thumbnail\n,"{B}",s3://t/2.jpg\n'),
        ("a.csv", f'filename,where\na.jpg,{A}\nb.mp4,"{B}"\n'),
        ("a.jsonl", f'{{"id": 1, "url": "{A}"}}\n\n{{"url": "{B}"}}\n'),
        ("a.txt", f'\ufeff{{"photo": "{A}", "label": "x"}}\r\n{{"photo": "{B}"}}'),
        ("a.jsonl", f'"{A}"\n"{B}"\n'),
    ],
)
def test_each_form_gives_the_same_addresses(name, content):
    assert read(content, name) == [A, B]


def test_a_comma_or_a_stray_quote_in_plain_text_is_part_of_the_name():
    assert read('a.jpg, copy.jpg\n"b.jpg\nc.jpg\n')[::2] == ["file:///lists/a.jpg%2C%20copy.jpg", "file:///lists/c.jpg"]


def test_a_relative_path_starts_from_the_list():
    assert read("a 1.jpg\n../b.jpg\n/c.jpg") == ["file:///lists/a%201.jpg", "file:///b.jpg", "file:///c.jpg"]
    near, local = read("x/a.jpg\n/c.jpg", home="s3://b/lists/")
    assert (near, "only a list that is itself in a folder" in local) == ("s3://b/lists/x/a.jpg", True)


def test_a_bad_line_is_named_and_costs_no_other():
    found = read(f"url,note\ns3://b/1.jpg,café\n{A},\nftp://h/3.jpg,\n".encode("cp1252"), "a.csv")
    assert [x[:7] for x in found] == ["s3://b/", "line 3:", "line 4:"]
    assert "save the list as UTF-8" in found[1]
    found = read(f'{{"url": "{A}"}}\n{{"url": \n{{"id": 3}}\n{{"url": "{B}"}}', "a.jsonl")
    assert found == [A, "line 2: it is not a JSON object or string", "line 3: it has no text in 'url'", B]


def test_an_open_quote_does_not_lose_addresses_silently():
    *_, last = read(f'url,size\n{A},1\ns3://b/2.jpg,"5 inch\ns3://b/3.jpg,2\n', "a.csv")
    assert last.startswith("line 4: a quote that was left open")


def test_two_columns_of_addresses_need_a_choice():
    table = f"small,large\ns3://t/1.jpg,{A}\n"
    with pytest.raises(JobError, match="small, large; name one with --column"):
        read(table, "a.csv")
    assert read(table, "a.csv", "Large") == read(table, "a.csv", "2") == [A]
    with pytest.raises(JobError, match="no column 'huge'; it has small, large"):
        read(table, "a.csv", "huge")


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [("a.xlsx", b"PK\x03\x04..", "save it as CSV"), ("a.json", f'[\n"{A}"\n]', "JSON Lines")],
)
def test_what_is_not_a_list_is_refused(name, content, advice):
    with pytest.raises(JobError, match=advice):
        read(content, name)
