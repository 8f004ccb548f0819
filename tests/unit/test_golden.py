from tests.golden import surface


def test_what_users_see_is_what_the_golden_files_hold():
    """After a change that users are meant to see, run `python -m tests.golden.surface`."""
    kept = {path.name: path for path in surface.HERE.glob("*.*") if path.suffix != ".py"}

    found = surface.files()

    assert found.keys() == kept.keys()
    for name, text in found.items():
        assert text.splitlines() == kept[name].read_text(encoding="utf-8").splitlines(), name
