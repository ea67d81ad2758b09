"""Programs keep working. The RPCs are held by `buf breaking`, in `make lint`."""

import pkgutil

import pytest

import tensorloft
from tests.promises import interface


def test_everything_that_was_released_is_still_there_or_is_named_in_the_changelog():
    assert interface.broken() == [], "keep it, or name it in backticks in CHANGELOG.md"


@pytest.mark.parametrize(
    ("line", "name", "other"),
    [
        ("python tensorloft.Trial.save [keyword_only] keep=None", "keep=", "Trial"),
        ("python tensorloft.Trial.save(tree, step)", "Trial.save()", "Loft.save"),
        ("python tensorloft.Attempt.state", "Attempt.state", "Attempt"),
        ("command tensorloft board logs --follow", "--follow", "board"),
        ("command tensorloft board logs [0] id", "tensorloft board logs", "tensorloft"),
        ("command tensorloft serve $TENSORLOFT_HOST", "TENSORLOFT_HOST", "TENSORLOFT"),
        ("route HEAD /w/{workspace}/download", "/w/{workspace}/download", "HEAD"),
        ("error Conflict FAILED_PRECONDITION 409 CONFLICT", "Conflict", "NotFound"),
    ],
)
def test_only_its_name_in_the_changelogs_topmost_section_lets_a_line_go(line, name, other):
    changelog = "# Changelog\n\n## Next\n\nThis concerns `{}`.\n\n## Last\n\nAnd `{}`.\n"
    assert interface.unannounced({line}, changelog.format(name, other)) == []
    assert interface.unannounced({line}, changelog.format(other, name)) == [line]


def test_nothing_is_public_without_being_recorded():
    assert sorted(interface.present() - interface.recorded()) == [], "hide it, or `make release`"


def test_no_module_is_public_by_accident():
    def public(package):
        found = pkgutil.iter_modules(package.__path__)
        return [each.name for each in found if not each.name.startswith("_")]

    assert public(tensorloft) == ["integrations", "programs", "proto"]
    assert public(tensorloft.programs) == []
