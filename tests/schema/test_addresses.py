import pytest

from framequeue.schema.addresses import without_secrets, without_secrets_in

S3 = "X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=A%2F1&X-Amz-Date=1&X-Amz-Expires=9&X-Amz-Signature=ab"


@pytest.mark.parametrize(
    ("address", "bare"),
    [
        ("https://me:p@ss@host/a.jpg", "https://host/a.jpg"),
        ("https://me:p/s#s@host/a.jpg", "https://host/a.jpg"),
        ("ftp://me:pass@host/a.jpg", "ftp://host/a.jpg"),
        (f"https://host/a.jpg?{S3}", "https://host/a.jpg"),
        (f"https://host/a.jpg?versionId=7&{S3}&X-Amz-Security-Token=t#x", "https://host/a.jpg?versionId=7#x"),
        ("https://host/a.jpg?AWSAccessKeyId=A&Signature=b%3D&Expires=1", "https://host/a.jpg"),
        ("https://host/a?generation=3&X-Goog-Date=1&X-Goog-Signature=ab", "https://host/a?generation=3"),
        ("https://host/a?snapshot=1&sv=2&se=3&sr=b&sp=r&skoid=4&sig=ab", "https://host/a?snapshot=1"),
        ("https://host/a?w=64&Policy=p&amp;Signature=s&Key-Pair-Id=K", "https://host/a?w=64"),
        ("https://host/o/a.jpg?alt=media&token=abc", "https://host/o/a.jpg?alt=media"),
        ("https://host/get?id=1&api_key=abc", "https://host/get?id=1"),
    ],
)
def test_an_address_loses_its_secrets_and_keeps_what_names_the_file(address, bare):
    assert without_secrets(address) == without_secrets(bare) == bare
    assert without_secrets_in(f"cannot read '{address}' now") == f"cannot read '{bare}' now"


@pytest.mark.parametrize(
    "address",
    [
        "https://host:8443/a@2x.jpg?st=5&se=9&key=b.jpg",
        "http://[::1]:80/@me/a.jpg?",
        "s3://bucket/me@home/a.jpg?sig=1",
        "file:///home/me@home/a.jpg",
    ],
)
def test_an_address_with_no_secret_is_unchanged(address):
    assert without_secrets(address) == address


def test_a_token_that_may_name_the_file_is_hidden_and_still_tells_files_apart():
    first, second = (without_secrets(f"https://host/download?token={token}") for token in ("one1", "two2"))
    assert first != second
    assert "one1" not in first
    assert without_secrets(first) == first
