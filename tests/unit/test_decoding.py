"""Bytes to text: strictly in secrets, and with visible escapes in logs."""

import json

import pytest

from kvwatch.core.messages import InputError
from kvwatch.logs import files
from kvwatch.text_files import read_secret

SECRET = "ключ-鍵-0123456789"


@pytest.fixture
def save(tmp_path):
    def save(content):
        (tmp_path / "file").write_bytes(content)
        return tmp_path / "file"

    return save


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)
def test_a_secret_is_the_same_from_any_editor(save, mark, encoding):
    assert read_secret(save(f"{mark} {SECRET}\r\n".encode(encoding))) == SECRET


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\nhunter2\xfe", "line 2: not valid UTF-8"),
        ("hunter2".encode("utf-16")[:-1], "not valid UTF-16"),
        ("hunter2".encode("utf-16-le"), "zero bytes"),
        ("hunter2".encode("utf-32"), "zero bytes"),
    ],
)
def test_a_secret_with_bad_bytes_is_refused_without_being_shown(save, content, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        read_secret(save(content))

    assert "hunter" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("Берёза", "windows-1251"), ("株式会社", "shift_jis"), ("Zoë", "utf-16be")],
)
def test_a_log_is_read_in_the_encoding_given(save, name, encoding):
    path = save(f"tenant\n{name}".encode(encoding))

    assert list(files.lines(str(path), encoding=encoding)) == ["tenant\n", name]


def test_a_byte_order_mark_overrides_the_encoding_given(save):
    path = save("Берёза".encode("utf-8-sig"))

    assert list(files.lines(str(path), encoding="shift_jis")) == ["Берёза"]


def test_bad_bytes_in_a_log_stay_apart_and_visible(save):
    assert list(files.lines(str(save(b"a\x81\na\x8d")))) == ["a\\x81\n", "a\\x8d"]


def test_bad_bytes_leave_json_readable(save):
    (line,) = files.lines(str(save(b'["\xfc", "C:\\\\x", "\\\\\xfc"]')))

    assert json.loads(files.for_json(line)) == ["\\xfc", "C:\\x", "\\\\xfc"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_a_log_of_wide_characters_is_refused_with_advice(save, encoding):
    with pytest.raises(InputError, match="--encoding utf-16le"):
        list(files.lines(str(save("tenant,prompt_tokens".encode(encoding)))))


def test_an_unknown_encoding_is_named(save):
    with pytest.raises(InputError, match="'klingon' is not known"):
        list(files.lines(str(save(b"a")), encoding="klingon"))
