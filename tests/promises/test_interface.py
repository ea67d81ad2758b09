"""Programs keep working. The RPCs are held by `buf breaking`, in `make lint`."""

import pkgutil

import tensorloft
from tests.promises import interface


def test_everything_that_was_released_is_still_there():
    assert sorted(interface.recorded() - interface.present()) == []


def test_nothing_is_public_without_being_recorded():
    assert sorted(interface.present() - interface.recorded()) == [], "hide it, or `make release`"


def test_no_module_is_public_by_accident():
    def public(package):
        found = pkgutil.iter_modules(package.__path__)
        return [each.name for each in found if not each.name.startswith("_")]

    assert public(tensorloft) == ["integrations", "programs", "proto"]
    assert public(tensorloft.programs) == []
