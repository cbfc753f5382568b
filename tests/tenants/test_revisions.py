"""Every revision says which releases can still use its schema, as the manual requires."""

from types import SimpleNamespace

import pytest
from alembic.script import ScriptDirectory

from kvgrove_migrations import schema


def check_declarations(modules):
    """`modules` are in order, oldest first."""
    allowed = [modules[0].revision]
    for module in modules[1:]:
        declared = getattr(module, "compatible_from", None)
        assert declared in allowed, (
            f"Revision {module.revision} must set compatible_from to one of {allowed}, or the "
            "previous release cannot start on it. See docs/contributing.md#writing-a-revision."
        )
        allowed = [*allowed[allowed.index(declared) :], module.revision]


def test_every_revision_declares_its_compatibility():
    scripts = ScriptDirectory(schema.SCRIPTS)
    assert len(scripts.get_heads()) == 1
    check_declarations([script.module for script in scripts.walk_revisions()][::-1])


@pytest.mark.parametrize("declared", [None, "0004", "0001", "3"])
def test_a_missing_own_lowered_or_unknown_declaration_is_caught(declared):
    modules = [
        SimpleNamespace(revision="0001"),
        SimpleNamespace(revision="0002", compatible_from="0001"),
        SimpleNamespace(revision="0003", compatible_from="0002"),
        SimpleNamespace(revision="0004", compatible_from=declared),
    ]
    with pytest.raises(AssertionError, match=r"0004 must set .* \['0002', '0003'\]"):
        check_declarations(modules)
