"""What the provider's groups are worth here."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Final

from tensorloft._core.errors import InvalidInput
from tensorloft_server.access.caller import Role

EVERYONE: Final = "*"
# The group is all before the last `=`, as a directory's names hold that sign and commas too.
_RULE: Final = re.compile(r"(.+)=([^=]+):\s*(viewer|editor|admin)", re.IGNORECASE)
_RUN_TOGETHER: Final = re.compile(r":\s*(viewer|editor|admin)[\s,]", re.IGNORECASE)


@dataclass(frozen=True)
class Rule:
    """Members of `group` have `role` in the workspace with that name or id."""

    group: str
    workspace: str
    role: Role

    def covers(self, groups: Collection[str]) -> bool:
        return self.group == EVERYONE or self.group in groups


def parse_rules(text: str) -> list[Rule]:
    """Read `--oidc-roles`, or raise `InvalidInput`."""
    rules = []
    for part in filter(None, map(str.strip, re.split("[;\n]", text))):
        if part.lower() == "none":
            continue
        match = _RULE.fullmatch(part)
        if not match or not match[2].strip() or _RUN_TOGETHER.search(part):
            raise InvalidInput(
                f"--oidc-roles has the invalid rule {part!r}; write GROUP=WORKSPACE:ROLE, where "
                "ROLE is viewer, editor or admin, and separate rules with semicolons"
            )
        rules.append(Rule(match[1].strip(), match[2].strip(), Role[match[3].upper()]))
    return rules
